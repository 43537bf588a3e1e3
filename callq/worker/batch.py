"""How many jobs to claim for each slot. Pure."""

# After this long, in seconds, the jobs of a batch that have not started go back to the store.
WINDOW = 0.010
# A batch is sized to take this long, so that it nearly always fits its window.
FILL = 0.005
# What reporting one outcome costs a runner, on top of the job's own time.
OVERHEAD = 0.000_002


def next_size(ran: int, seconds: float, round_trip: float, most: int) -> int:
    """The size that follows a batch of `ran` jobs. It grows only while a job takes less time than a round trip."""
    each = seconds / ran + OVERHEAD
    return 1 if each >= round_trip else max(1, min(2 * ran, int(FILL / each), most))
