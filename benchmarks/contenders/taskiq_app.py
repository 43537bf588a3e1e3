"""Taskiq on its stream broker, with no result backend. The list broker is barely faster, and can lose jobs."""

import os

import job
from taskiq_redis import RedisStreamBroker

from contenders import aio

# From the stream's beginning, or the worker would skip what was pushed before it started.
broker = RedisStreamBroker(os.environ["BENCH_URL"], consumer_id="0")


# A coroutine, as a plain function would be sent to a thread.
@broker.task
async def mark(number):
    job.mark(number)


def push_each(numbers):
    aio.run(aio.in_turn(mark.kiq, numbers))


def push_many(numbers):
    aio.run(aio.at_once(mark.kiq, numbers))
