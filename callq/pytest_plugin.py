"""The `callq_queue` fixture. pytest finds it through an entry point."""

from collections.abc import Iterator

import pytest

from callq.testing import Queue


@pytest.fixture
def callq_queue() -> Iterator[Queue]:
    """A private callq queue, with `.jobs`, `.drain()` and `.advance(duration)`."""
    with Queue() as queue:
        yield queue
