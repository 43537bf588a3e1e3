"""SAQ with results off. Run as a module, this is its worker, on uvloop."""

import os

import job
from saq import Queue, Worker

from contenders import aio

queue = Queue.from_url(os.environ["BENCH_URL"])


async def mark(context, *, number):
    job.mark(number)


def push(number):
    return queue.enqueue("mark", number=number, ttl=-1)


def push_each(numbers):
    aio.run(aio.in_turn(push, numbers))


def push_many(numbers):
    aio.run(aio.at_once(push, numbers))


if __name__ == "__main__":
    aio.run(Worker(queue, [mark]).start())
