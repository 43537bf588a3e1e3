"""The worker and its runners. Start reading at `loop.py`."""
