"""The SQL store: one implementation, over a small dialect for each database."""
