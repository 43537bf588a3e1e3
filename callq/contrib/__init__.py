"""Bundled plugins. They use public names only, as yours would."""
