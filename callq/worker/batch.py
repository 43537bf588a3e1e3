"""How many jobs to claim for each slot. Pure."""

# After this long, in seconds, the jobs of a batch that have not started go back to the store.
WINDOW = 0.010
# A batch is sized to take this long, so that it nearly always fits its window.
FILL = 0.004
# What reporting one outcome costs a runner, on top of the job's own time.
OVERHEAD = 0.000_002
# From this size on, the next batch is claimed while the runner works on this one.
AHEAD = 50


def next_size(claimed: int, job_time: float, round_trip: float, most: int) -> int:
    """The size that follows one of `claimed` jobs. It grows only while a job takes less time than a round trip."""
    each = job_time + OVERHEAD
    return 1 if each >= round_trip else max(1, min(2 * claimed, int(FILL / each), most))
