"""The job. It is a plain function, and knows nothing of the web."""

from math import isqrt

import callq

STEPS = 20


def count_primes(below: int) -> dict[str, int]:
    job, primes = callq.current_job(), 0
    for step in range(STEPS):
        numbers = range(max(below * step // STEPS, 2), below * (step + 1) // STEPS)
        primes += sum(all(number % factor for factor in range(2, isqrt(number) + 1)) for number in numbers)
        job.progress(step + 1, STEPS, f"{primes:,} so far")
    return {"below": below, "primes": primes}
