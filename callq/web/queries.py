"""A request's values, checked."""

import re
from collections.abc import Collection
from reprlib import repr as brief
from urllib.parse import parse_qsl, urlencode

from starlette.datastructures import ImmutableMultiDict

from callq import options
from callq.admin import Filter
from callq.tries import STATES

LONGEST_TEXT = 500
_PAGE = re.compile(r"/(?:jobs(?:/[0-9a-f]{1,32})?|callbacks|workers|schedules|plugins)?")


class Refusal(Exception):
    """An answer other than the one that was asked for, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def expected(name: str, wanted: str, given: str) -> Refusal:
    return Refusal(400, f'"{name}" must be {wanted}, not {brief(given)}.')


class Query(ImmutableMultiDict[str, str]):
    """The query string, and a form's fields."""

    def text(self, name: str) -> str:
        value = self.get(name, "")
        if len(value) > LONGEST_TEXT or not value.isprintable():
            raise expected(name, f"at most {LONGEST_TEXT} printable characters", value)
        return value

    def number(self, name: str, default: int, most: int) -> int:
        value = self.get(name) or str(default)
        if not re.fullmatch("[0-9]{1,15}", value) or not 1 <= int(value) <= most:
            raise expected(name, f"a whole number from 1 to {most:,}", value)
        return int(value)

    def choice(self, name: str, choices: Collection[str], default: str = "") -> str:
        value = self.get(name) or default
        if value != default and value not in choices:
            raise expected(name, f"one of {', '.join(choices)}", value)
        return value

    def queues(self) -> list[str]:
        try:
            return [options.queue(name) for name in self.getlist("queue") if name]
        except ValueError as error:
            raise Refusal(400, f'"queue" {error}.') from None

    def queue(self) -> str | None:
        return next(iter(self.queues()), None)

    def job_id(self) -> str:
        value = self.get("id", "")
        if "id" in self and not options.is_id(value):
            raise expected("id", "a job's id, of 32 hex digits", value)
        return value

    def filter(self) -> Filter:
        named = self.choice("state", STATES)
        return Filter(
            state=next((state for state in STATES if state == named), None),
            queue=self.queue(),
            callback=self.text("callback") or None,
            text=self.text("q").strip() or None,
            as_of=self.number("as_of", 1, 10**14) if "as_of" in self else None,
        )

    def destination(self) -> str:
        """Where to go next. It can only be one of our own pages."""
        path, _, query = self.get("next", "").partition("?")
        return own_page(path, query)


def own_page(path: str, query: str) -> str:
    if not _PAGE.fullmatch(path):
        return "/"
    kept = urlencode([pair for pair in parse_qsl(query) if pair[0] != "token"])
    return f"{path}?{kept}" if kept else path


def fields(which: Filter) -> dict[str, object]:
    """The query that stands for a filter."""
    return {"state": which.state, "queue": which.queue, "callback": which.callback, "q": which.text}
