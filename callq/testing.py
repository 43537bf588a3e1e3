"""A private queue for tests. With pytest, ask for the `callq_queue` fixture."""

import os
from typing import Self

from callq import api, bodies, codec, durations, hooks, plugins, schedules, sources, sync
from callq.durations import Duration
from callq.errors import Retry
from callq.job import Job
from callq.stores.contract import Claim


class Queue:
    """While it is open, every push goes to a store in memory, whatever the settings or the application say."""

    def __init__(self) -> None:
        self._pushed: dict[str, Job] = {}

    def __enter__(self) -> Self:
        process = sources.process
        self._layers = process.configured, process.pinned
        private = {"url": f"sqlite:///:memory:{os.urandom(8).hex()}", "namespace": "callq"}
        process.pinned = sources.layer(private, "callq.testing")
        api.default_client.cache_clear()
        self._client = api.default_client()
        # The store lives only as long as something holds it, and configure() replaces the default client.
        self._client.link.open()
        try:
            plugins.load(self._client.settings)
        except BaseException:
            self._restore_settings()
            raise
        self._saved = [
            (table, table.copy()) for table in (hooks.registry, hooks.counts, plugins.active, schedules.declared)
        ]
        hooks.counts.clear()
        hooks.register(hooks.Hook("callq/after_push", float("-inf"), self._note, self._note, 1))
        return self

    def __exit__(self, *_: object) -> None:
        for table, saved in self._saved:
            table.clear()
            table.update(saved)  # type: ignore[arg-type]
        self._restore_settings()
        del self._client

    def _restore_settings(self) -> None:
        sources.process.configured, sources.process.pinned = self._layers
        api.default_client.cache_clear()

    def _note(self, job: Job) -> None:
        # Read back from the store, so that a test sees what a worker would.
        if record := self._client.records([job.id], ["body"]).get(job.id):
            body = bodies.parse(record.body)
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
                if (error := sync.run_claimed(client, job)) and not isinstance(error, Retry):
                    raise error

    def advance(self, duration: Duration) -> None:
        """Set the queue's clock forward, so that delayed jobs, retries and schedules fall due."""
        scheduler = schedules.Scheduler(client := api.loaded())
        scheduler.fire_due()
        # A delay is stored a millisecond long, so that it never ends early.
        step = durations.millis(durations.seconds(duration)) + 1
        client.link.write(lambda store, token: store.advance(token, step))
        scheduler.fire_due()
