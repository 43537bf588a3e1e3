"""callq on its defaults. It finds the store in CALLQ_URL."""

import callq


def push_each(numbers):
    for number in numbers:
        callq.push({"callback": "job.mark", "args": [number]})


def push_many(numbers):
    callq.push_many({"callback": "job.mark", "args": [number]} for number in numbers)
