"""The one job that every contender runs: note the time in its own slot of the tally file."""

import mmap
import os
from time import monotonic

with open(os.environ["BENCH_TALLY"], "r+b") as file:
    # Mapped, so that a job makes no system call and the harness sees its mark at once.
    times = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def mark(number):
    times[number] = monotonic()
