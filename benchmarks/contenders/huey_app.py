"""Huey, on Redis or SQLite, with results off. It deletes a job as it takes it. Run as a module, this is its worker."""

import os
import sys

import job

url = os.environ["BENCH_URL"]
# Huey imports every driver that it finds. Its users would not have the PostgreSQL contenders' installed.
sys.modules["psycopg"] = None
if url.startswith("sqlite:"):
    # Huey imports redis-py whenever it can. Someone who runs it on SQLite would not have that installed.
    sys.modules["redis"] = None
    from huey import SqliteHuey

    # callq's durability: every push is synced to disk, and the worker's own writes are not.
    huey = SqliteHuey(filename=url.removeprefix("sqlite:///"), results=False, fsync="NO_FSYNC" not in os.environ)
else:
    from huey import RedisHuey

    huey = RedisHuey(url=url, results=False)

mark = huey.task()(job.mark)


def push_each(numbers):
    for number in numbers:
        mark(number)


def push_many(numbers):
    mark.map(numbers)


if __name__ == "__main__":
    # One thread, the default: more only fight over the GIL. The delays apply to SQLite, which Huey polls.
    huey.create_consumer(periodic=False, check_worker_health=False, initial_delay=0.01, max_delay=0.01).run()
