"""Retry, cancel and delete jobs, by id or by filter."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter

from msgspec import Struct

from callq import api
from callq.admin.listing import STEP, Filter, distinct, find, records_of, so_far
from callq.admin.queues import overview_of
from callq.client import Client
from callq.handle import refusal
from callq.stores.contract import Change, Record
from callq.tries import ENDED, STATES, WAITING, State

_CHANGEABLE: dict[Change, tuple[State, ...]] = {
    "retry": ("failed",),
    "cancel": (*WAITING, "running"),
    "delete": (*WAITING, *ENDED),
}
# The way that jobs mostly move, so that one which does so during a sweep is met further on.
_ONWARD: tuple[State, ...] = ("blocked", "scheduled", "ready", "running", *ENDED)


class Changed(Struct):
    """How many jobs were changed, and why each of the others was not."""

    count: int = 0
    refused: dict[str, str] = {}


def count(which: Filter, change: Change | None = None, *, client: Client | None = None) -> int:
    """How many jobs match; with `change`, how many it would reach. With `as_of`, it may be more."""
    client = api.loaded(client)
    states = which.states(_CHANGEABLE[change] if change else STATES)
    if which.parts() or (change and not client.link.address.kind.is_store):
        return sum(map(which.accepts, distinct(records_of(client, which, states, which.parts(), STEP))))
    counts = overview_of(client).counts
    return sum(counts[queue].get(state, 0) for queue in counts if which.queue in (None, queue) for state in states)


def _matching(change: Change, which: Filter, states: Sequence[State], client: Client) -> Iterator[tuple[State, str]]:
    def records(states: Sequence[State]) -> Iterator[Record]:
        return filter(which.accepts, records_of(client, which, states, which.parts(), STEP))

    if change == "retry":
        # In the order of their pushes, which also puts parents before their children.
        yield from (each[1:] for each in sorted((record.seq, record.state, record.id) for record in records(states)))
        return
    for state in sorted(states, key=_ONWARD.index):
        found: Iterable[tuple[int, str]] = ((record.seq, record.id) for record in records([state]))
        # Children first, or the end of their parents would cancel them out of the list.
        yield from ((state, job_id) for _, job_id in (sorted(found, reverse=True) if state == "blocked" else found))


class _Changing:
    def __init__(self, change: Change, client: Client) -> None:
        self.change, self.client, self.changed = change, client, Changed()
        # What must not be tried again: a refusal in that state, and a cancel, after which a running job stays listed.
        self._refused: set[tuple[State | None, str]] = set()
        self._cancelled: set[str] = set()

    def matching(self, which: Filter) -> None:
        which = so_far(which, client=self.client)
        states = which.states(_CHANGEABLE[self.change])
        # Jobs move while they are listed, and some to where the listing has been. So go on until none is found.
        while self._sweep(which, states) and self.change != "retry":
            states = [state for state in states if state not in ENDED]

    def _sweep(self, which: Filter, states: Sequence[State]) -> bool:
        listed = _matching(self.change, which, states, self.client)
        new = (each for each in listed if each not in self._refused and each[1] not in self._cancelled)
        found_any = False
        for state, run in groupby(new, itemgetter(0)):
            found_any = True
            self.each(map(itemgetter(1), run), state)
        return found_any

    def each(self, ids: Iterator[str], state: State | None = None) -> None:
        change, changed = self.change, self.changed
        # A job that has moved on since it was listed no longer matches, though a cancel should still catch it.
        only = None if change == "cancel" else state
        while step := list(islice(ids, STEP)):
            replies = self.client.link.write(lambda store, token: store.change(token, change, step, only))
            for job_id, reply in zip(step, replies, strict=True):
                if reply != "ok":
                    changed.refused[job_id] = refusal(change, job_id, reply)
                    self._refused.add((state, job_id))
                elif job_id not in self._cancelled:
                    changed.count += 1
                    changed.refused.pop(job_id, None)
                    if change == "cancel":
                        self._cancelled.add(job_id)


def _change(change: Change, which: Filter | Iterable[str] | str, client: Client | None) -> Changed:
    client = api.loaded(client)
    if change == "cancel":
        client.link.need("cancelling")
    changing = _Changing(change, client)
    if isinstance(which, Filter):
        changing.matching(which)
    else:
        ids = [find(prefix, client=client) for prefix in ([which] if isinstance(which, str) else which)]
        changing.each(iter(dict.fromkeys(ids)))
    return changing.changed


def retry(which: Filter | Iterable[str] | str, *, client: Client | None = None) -> Changed:
    """Run failed or cancelled jobs again, with fresh tries. A filter with no state means the failed ones."""
    return _change("retry", which, client)


def cancel(which: Filter | Iterable[str] | str, *, client: Client | None = None) -> Changed:
    return _change("cancel", which, client)


def delete(which: Filter | Iterable[str] | str, *, client: Client | None = None) -> Changed:
    """Remove jobs that are not running, with their results and errors."""
    return _change("delete", which, client)


def purge(queue: str | None = None, *, client: Client | None = None) -> Changed:
    """Delete the jobs that are waiting, in one queue or in all."""
    return delete(Filter(state=WAITING, queue=queue), client=client)
