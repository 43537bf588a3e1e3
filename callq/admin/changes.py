"""Retry, cancel and delete jobs, by id or by filter."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter

from msgspec import Struct

from callq import api
from callq.admin.listing import STEP, Filter, distinct, find, records_of, so_far
from callq.admin.queues import overview_of
from callq.client import Client
from callq.handle import refusal
from callq.stores.contract import Change
from callq.tries import ENDED, STATES, WAITING, State

_CHANGEABLE: dict[Change, tuple[State, ...]] = {
    "retry": ("failed",),
    "cancel": (*WAITING, "running"),
    "delete": (*WAITING, *ENDED),
}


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


def _matching(change: Change, which: Filter, client: Client) -> Iterator[tuple[State, str]]:
    which = so_far(which, client=client)
    # Blocked jobs go first, or the end of their parents would cancel them out of the list.
    states = sorted(which.states(_CHANGEABLE[change]), key=lambda state: state != "blocked")
    records = filter(which.accepts, records_of(client, which, states, which.parts(), STEP))
    if change == "retry":
        # In the order of their pushes, which also puts parents before their children.
        pushes = sorted((record.seq, record.state, record.id) for record in records)
        return ((state, job_id) for _, state, job_id in pushes)
    # A running job stays on the list after its cancel, so it could be counted again.
    return ((record.state, record.id) for record in (distinct(records) if change == "cancel" else records))


def _change(change: Change, which: Filter | Iterable[str] | str, client: Client | None) -> Changed:
    client, changed = api.loaded(client), Changed()
    if change == "cancel":
        client.link.need("cancelling")
    if isinstance(which, Filter):
        for state, run in groupby(_matching(change, which, client), itemgetter(0)):
            # A job that has moved on since it was listed no longer matches, though a cancel should still catch it.
            _change_each(client, change, map(itemgetter(1), run), None if change == "cancel" else state, changed)
    else:
        ids = [find(prefix, client=client) for prefix in ([which] if isinstance(which, str) else which)]
        _change_each(client, change, iter(dict.fromkeys(ids)), None, changed)
    return changed


def _change_each(client: Client, change: Change, ids: Iterator[str], only: State | None, changed: Changed) -> None:
    while step := list(islice(ids, STEP)):
        replies = client.link.write(lambda store, token: store.change(token, change, step, only))
        for job_id, reply in zip(step, replies, strict=True):
            changed.refused.pop(job_id, None)
            if reply == "ok":
                changed.count += 1
            else:
                changed.refused[job_id] = refusal(change, job_id, reply)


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
