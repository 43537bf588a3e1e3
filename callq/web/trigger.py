"""A short-lived worker, for hosts that have no cron and no daemon."""

import sys
import threading
import time
from collections.abc import Sequence

from msgspec import structs

from callq import api
from callq.client import Client
from callq.worker.events import Event
from callq.worker.reporter import Console
from callq.worker.worker import Worker

# Together they stay under the 30 seconds that many proxies and monitors allow.
MAX_TIME = 20.0
GRACE = 5.0


class _NoConsole:
    """A host app has its own output, and gets the reports through the "callq.worker" logger."""

    heartbeat: float | None = None

    def show(self, events: list[Event]) -> None:
        pass


class Trigger:
    def __init__(self, console: Console | None) -> None:
        self._console = console or _NoConsole()
        self._lock = threading.Lock()

    def run(self, client: Client, queues: Sequence[str], limit: int) -> dict[str, object]:
        answer: dict[str, object] = {"busy": False, "done": 0, "failed": 0, "retrying": 0, "unfinished": 0}
        if not self._lock.acquire(blocking=False):
            return answer | {"busy": True, "seconds": 0}
        started = time.monotonic()
        try:
            # There, each job has already run inside its push.
            if client.link.address.scheme != "sync":
                answer |= self._work(api.loaded(client), queues, limit)
        finally:
            self._lock.release()
        return answer | {"seconds": round(time.monotonic() - started, 3)}

    def _work(self, client: Client, queues: Sequence[str], limit: int) -> dict[str, int]:
        given = client.settings
        max_time = given.max_time or MAX_TIME
        settings = structs.replace(
            given,
            limit=limit,
            max_time=max_time,
            # A job that cannot fit in one call would be handed back for ever, and hold up all those behind it.
            timeout=min(given.timeout or max_time, max_time),
            grace=GRACE if given.grace is None else given.grace,
            stop_when_empty=True,
            queues=tuple(dict.fromkeys(queues, 0).items()) or given.queues,
            # A job on the server's own thread could not be ended when the time is up.
            runners=given.runners if given.runners[1] else (1, 1),
            reload=False,
        )
        # Runners take their import path from this process.
        if settings.root not in sys.path:
            sys.path.insert(0, settings.root)
        with Client.of(settings) as own:
            worker = Worker(own, self._console)
            worker.run()
        names = {"done": "done", "failed": "failed", "retrying": "scheduled", "unfinished": "ready"}
        return {name: worker.counts[state] for name, state in names.items()}
