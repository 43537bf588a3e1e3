"""Retry, cancel and delete jobs, by id or by filter."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from msgspec import Struct

from callq import api
from callq.admin.listing import STEP, Filter, distinct, find, records_of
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
    """How many jobs match; with `change`, how many it would reach."""
    client = api.loaded(client)
    states = which.states(_CHANGEABLE[change] if change else STATES)
    if which.parts() or (change and not client.link.address.kind.is_store):
        return sum(map(which.accepts, distinct(records_of(client, which, states, which.parts(), STEP))))
    counts = overview_of(client).counts
    return sum(counts[queue].get(state, 0) for queue in counts if which.queue in (None, queue) for state in states)


def _change(change: Change, which: Filter | Iterable[str] | str, client: Client | None) -> Changed:
    client = api.loaded(client)
    if change == "cancel":
        client.link.need("cancelling")
    groups: Iterable[tuple[State | None, Iterator[str]]]
    if isinstance(which, Filter):
        # Jobs that are pushed from now on were not in the count that someone agreed to.
        began = overview_of(client).now + 1
        # Blocked jobs go first, or the end of their parents would cancel them out of the list.
        records = records_of(
            client, which, sorted(which.states(_CHANGEABLE[change]), key="blocked".__ne__), which.parts(), STEP
        )
        # A running job stays after its cancel, so it could be counted again. Other changes take theirs off the list.
        records = distinct(records) if change == "cancel" else records
        chosen = (record for record in records if record.pushed <= began and which.accepts(record))
        groups = ((state, (record.id for record in run)) for state, run in groupby(chosen, lambda record: record.state))
    else:
        named = [which] if isinstance(which, str) else which
        groups = [(None, iter(dict.fromkeys([find(prefix, client=client) for prefix in named])))]
    changed = Changed()
    for state, ids in groups:
        # A job that has moved on since it was listed no longer matches, though a cancel should still catch it.
        orphans = _change_each(client, change, ids, None if change == "cancel" else state, changed)
        # Children that came up before their parents were retried. They were listed from the newest.
        while orphans and len(left := _change_each(client, change, reversed(orphans), state, changed)) < len(orphans):
            orphans = left
    return changed


def _change_each(client: Client, change: Change, ids: Iterator[str], only: State | None, changed: Changed) -> list[str]:
    """Add the outcomes to `changed`. Returns the jobs that were refused on account of a parent."""
    orphans = []
    while step := list(islice(ids, STEP)):
        replies = client.link.write(lambda store, token: store.change(token, change, step, only))
        for job_id, reply in zip(step, replies, strict=True):
            changed.refused.pop(job_id, None)
            if reply == "ok":
                changed.count += 1
            else:
                changed.refused[job_id] = refusal(change, job_id, reply)
                orphans += [job_id] * (reply == "parent")
    return orphans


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
