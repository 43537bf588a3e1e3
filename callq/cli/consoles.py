"""A worker's output away from a terminal: plain lines, or JSON."""

import json
import sys
import time
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import TextIO

from callq.settings import Settings
from callq.worker import events
from callq.worker.events import Event

# These are about the worker's own trouble, and go to stderr.
_ALARMS = ("warning", "outage", "reconnected")


def is_shown(event: Event, settings: Settings) -> bool:
    kind = event.get("event")
    return settings.debug if kind == "idle" else not settings.quiet or kind in events.TROUBLE or kind == "output"


def debug_line(event: Event) -> str:
    return f"Debug: {event['message']}\n"


@lru_cache(maxsize=1)
def _stamp(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


class PlainConsole:
    """One line for each event, flushed. A job's own output passes through as it is."""

    heartbeat: float | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._mid_line = False

    def show(self, found: list[Event]) -> None:
        pieces = [self.render(event) for event in found if is_shown(event, self.settings)]
        for stream, run in groupby(pieces, itemgetter(0)):
            stream.write("".join(map(itemgetter(1), run)))
            stream.flush()

    def render(self, event: Event) -> tuple[TextIO, str]:
        kind = event.get("event")
        if kind == "output":
            self._mid_line = not event["text"].endswith("\n")
            return getattr(sys, event["stream"]), event["text"]
        if kind == "idle":
            return sys.stderr, debug_line(event)
        line = f"{_stamp(event.get('time'))} {events.summary(event)}\n"
        if event.get("traceback") and (self.settings.debug or kind == "warning"):
            line += "".join(f"    {text}\n" for text in events.as_lines(event["traceback"]))
        if self._mid_line:
            self._mid_line, line = False, f"\n{line}"
        return sys.stderr if kind in _ALARMS else sys.stdout, line


@lru_cache(maxsize=2)
def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")


class JsonConsole(PlainConsole):
    """One object to a line on stdout, a job's own output included."""

    def render(self, event: Event) -> tuple[TextIO, str]:
        if event.get("event") == "idle":
            return sys.stderr, debug_line(event)
        fields = event | {name: _iso(event[name]) for name in ("time", "retry_at") if name in event}
        fields.pop("stacks", None)
        return sys.stdout, json.dumps(fields, default=repr) + "\n"
