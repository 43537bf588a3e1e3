"""Hold a push that is made in an atomic block until that commits."""

import logging
from collections.abc import Callable
from typing import Any

from django.db import connections

import callq

logger = logging.getLogger("callq.django")


def add_hooks() -> None:
    # Last, so that what other filters put around the send waits with it.
    callq.add_filter("callq/send", _hold, priority=1000)


def _will_commit(connection: Any) -> bool:
    # With autocommit off, Django may never run what waits for a commit, and the job would be lost.
    if not connection.in_atomic_block or not connection.commit_on_exit:
        return False
    # The block around a TestCase is no part of the code under test.
    return not all(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def _hold(send: Callable[[], object], job: callq.Job) -> Callable[[], object]:
    awaited = [connection for connection in connections.all(initialized_only=True) if _will_commit(connection)]
    if not awaited:
        return send
    left = len(awaited)

    def committed() -> None:
        nonlocal left
        left -= 1
        if not left:
            try:
                send()
            except Exception:
                # Django would drop every callback after one that raises.
                logger.exception("The push of %s (job %s) failed after the commit.", job.callback, job.id)

    def wait() -> None:
        # On all of them now, and not in a chain: each ties the callback to the savepoints that are open at this moment.
        for connection in awaited:
            connection.on_commit(committed)

    return wait
