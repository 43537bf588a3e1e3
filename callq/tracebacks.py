"""From an exception to the record that is stored and shown."""

import os
import re
import time
from traceback import TracebackException

from callq.errors import Rejected
from callq.text import storable
from callq.tries import Failure, Stack

_PACKAGE = os.path.dirname(__file__) + os.sep
_CONTRIB = os.path.join(_PACKAGE, "contrib")
_LONGEST_CHAIN = 10
_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")


def _kept(text: str, limit: int) -> str:
    """An error about a connection often quotes its URL."""
    return storable(_PASSWORD.sub(r"\1***@", text), limit)


def _is_machinery(filename: str) -> bool:
    own = filename.startswith(_PACKAGE) and not filename.startswith(_CONTRIB)
    return own or filename.startswith("<frozen importlib") or filename.endswith(f"importlib{os.sep}__init__.py")


def describe(error: BaseException) -> Failure:
    """The error with the job's own frames: callq's and the import system's are left out."""
    if isinstance(error, Rejected):
        return Failure("rejected", storable(str(error), 2000), time=time.time())
    trace = TracebackException.from_exception(error)
    stacks: list[Stack] = []
    link: TracebackException | None = trace
    cause: BaseException | None = error
    is_cause = False
    while link and cause is not None and len(stacks) < _LONGEST_CHAIN:
        link.stack[:] = [frame for frame in link.stack if not _is_machinery(frame.filename)]
        frames = [(storable(frame.filename, 500), frame.lineno or 0, frame.name) for frame in link.stack[-30:]]
        stacks.append(Stack(type(cause).__name__, _kept(str(link), 2000), frames, is_cause))
        is_cause = link.__cause__ is not None
        if is_cause:
            link, cause = link.__cause__, cause.__cause__
        else:
            link, cause = None if link.__suppress_context__ else link.__context__, cause.__context__
    summary = f"{stacks[0].type}: {stacks[0].message}".removesuffix(": ")
    text = _kept("".join(trace.format()).rstrip(), 32_000)
    if isinstance(error, BaseExceptionGroup) or hasattr(error, "__notes__"):
        # Only the text has all of it.
        stacks = []
    if isinstance(error, BaseExceptionGroup):
        summary += f", first: {describe(error.exceptions[0]).summary}"
    return Failure("exception", summary, text, time=time.time(), stacks=stacks)
