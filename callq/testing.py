"""A private queue for tests. With pytest, ask for the `callq_queue` fixture."""

import os
from contextlib import ExitStack
from typing import Any, Self

from callq import api, bodies, codec, durations, hooks, plugins, schedules, sources, sync
from callq.client import Client
from callq.durations import Duration
from callq.errors import Retry
from callq.job import Job
from callq.stores.contract import Claim, NewJob
from callq.stores.link import Link


class Queue:
    """While it is open, every push goes to a store in memory, whatever the settings or the application say."""

    def __init__(self) -> None:
        self._pushed: dict[str, Job] = {}

    def __enter__(self) -> Self:
        private = {"url": f"sqlite:///:memory:{os.urandom(8).hex()}", "namespace": "callq"}
        with ExitStack() as undo:
            undo.callback(api.default_client.cache_clear)
            for owner, name in (sources.process, "configured"), (sources.process, "pinned"), (Client, "diverted"):
                undo.callback(setattr, owner, name, getattr(owner, name))
            sources.process.pinned = sources.layer(private, "callq.testing")
            api.default_client.cache_clear()
            Client.diverted = Link(api.default_client().settings)
            Client.diverted.observer = self._note
            api.loaded()
            tables: list[dict[Any, Any]] = [hooks.registry, hooks.counts, plugins.active, schedules.declared]
            for table in tables:
                undo.callback(table.update, dict(table))
                undo.callback(table.clear)
            hooks.counts.clear()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _note(self, job: NewJob) -> None:
        # Decoded again, so that a test sees what a worker would.
        body = bodies.parse(job.body)
        self._pushed[job.id] = Job(job.id, job.queue, body.callback, *bodies.restore(body, codec.Decoder()))

    @property
    def jobs(self) -> list[Job]:
        """Every job that was pushed, in order, whether it has run or not."""
        return list(self._pushed.values())

    def drain(self) -> int:
        """Run each ready job in this thread, those that they push included, and return how many ran.

        A job's error is raised here, after its retry or failure is stored. Call it again to go on.
        """
        client, count = api.loaded(), 0
        while True:
            reply = sync.exchange(client, claim=Claim(), upkeep=True)
            if not reply.jobs and reply.next_due:
                return count
            for job in reply.jobs:
                count += 1
                if (error := sync.run_claimed(client, job)) is not None and not isinstance(error, Retry):
                    raise error

    def advance(self, duration: Duration) -> None:
        """Set the queue's clock forward, so that delayed jobs, retries and schedules fall due."""
        scheduler = schedules.Scheduler(client := api.loaded())
        scheduler.fire_due()
        # A delay is stored a millisecond long, so that it never ends early.
        step = durations.millis(durations.seconds(duration)) + 1
        client.link.write(lambda store, token: store.advance(token, step))
        scheduler.fire_due()
