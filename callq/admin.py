"""See and steer a queue from code. The commands and the dashboard are thin fronts over this.

Every function takes `client`, which defaults to the module-level one. None imports or unpickles anything from a job.
"""

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import groupby, islice, zip_longest
from typing import Any, get_args

from msgspec import Struct, json

from callq import api, bodies, callables, info, options, schedules
from callq.client import Client
from callq.errors import JobNotFound, SettingsError, suggestion
from callq.handle import not_found, refusal
from callq.info import JobInfo
from callq.stores.contract import EVERY_QUEUE, Change, Overview, Part, Record
from callq.tries import ENDED, STATES, WAITING, State

# Jobs are changed this many at a time, so that no call holds the store for long.
STEP = 500
# With no state named, jobs are listed by how much they are likely to matter.
_ORDER: tuple[State, ...] = ("running", "failed", "ready", "scheduled", "blocked", "cancelled", "done")
_CHANGEABLE: dict[Change, tuple[State, ...]] = {
    "retry": ("failed",),
    "cancel": (*WAITING, "running"),
    "delete": (*WAITING, *ENDED),
}


class Filter(Struct, frozen=True, kw_only=True):
    """Which jobs. `callback` is a name or a glob; `text` is looked for in the stored job and its errors."""

    state: State | Sequence[State] | None = None
    queue: str | None = None
    callback: str | None = None
    text: str | None = None

    def states(self, default: Sequence[State]) -> Sequence[State]:
        named = [self.state] if isinstance(self.state, str) else self.state or default
        for state in named:
            if state not in get_args(State):
                raise SettingsError(f'There is no state "{state}". {suggestion(state, STATES)}')
        return named

    def parts(self) -> list[Part]:
        return ["body", "errors"] if self.text else ["body"] if self.callback else []

    def accepts(self, record: Record) -> bool:
        if self.callback and not callables.matches(bodies.header(record.body).callback, self.callback):
            return False
        if not self.text:
            return True
        stored = b" ".join([record.id.encode(), record.body, *record.errors]).decode(errors="replace").lower()
        # As typed, to find a piece of the JSON; and as JSON spells it, to find a quote or a backslash in a value.
        return any(form.lower() in stored for form in (self.text, json.encode(self.text).decode()[1:-1]))


class QueueStatus(Struct):
    """A queue's jobs by state. `oldest_ready` is how many seconds the oldest ready one has waited."""

    name: str
    ready: int = 0
    scheduled: int = 0
    blocked: int = 0
    running: int = 0
    failed: int = 0
    done: int = 0
    cancelled: int = 0
    paused: bool = False
    oldest_ready: float | None = None


class RunningJob(Struct):
    id: str
    callback: str
    queue: str
    seconds: float
    progress: str


class WorkerStatus(Struct):
    """A live worker. No `queues` means all; `silence` is the seconds since it was last in touch."""

    id: str
    name: str
    host: str
    pid: int
    queues: list[str]
    runners: int
    concurrency: int
    uptime: float
    stopping: bool
    running: int
    jobs: list[RunningJob]
    done: int
    failed: int
    silence: float = 0


class Status(Struct):
    queues: list[QueueStatus]
    workers: list[WorkerStatus]
    paused: bool


class Page(Struct):
    """`more` is true if another page follows. `complete` is false if a search stopped at its `budget`."""

    jobs: list[JobInfo]
    more: bool
    complete: bool


class Changed(Struct):
    """How many jobs were changed, and why each of the others was not."""

    count: int = 0
    refused: dict[str, str] = {}


class ScheduleStatus(Struct):
    name: str
    callback: str
    when: str
    next_run: datetime | None
    last_run: datetime | None
    last_job: str | None
    last_state: State | None


def _overview(client: Client) -> Overview:
    return client.link.read(lambda store: store.overview())  # type: ignore[no-any-return]


def status(*, client: Client | None = None) -> Status:
    overview = _overview(api.loaded(client))
    everything = overview.paused.get(EVERY_QUEUE, False)
    queues = []
    for name in sorted({*overview.counts, *overview.paused} - {EVERY_QUEUE}):
        counts: dict[Any, Any] = overview.counts.get(name, {})
        queues.append(QueueStatus(name, **counts, paused=overview.paused.get(name, everything)))
        if name in overview.oldest_ready:
            queues[-1].oldest_ready = max(overview.now - overview.oldest_ready[name], 0) / 1000
    workers = []
    for seen, text in overview.workers:
        workers.append(json.decode(text, type=WorkerStatus))
        workers[-1].silence = max(overview.now - seen, 0) / 1000
    return Status(queues, sorted(workers, key=lambda worker: worker.name), everything)


def _queue_records(client: Client, state: State, queue: str, parts: Sequence[Part], size: int) -> Iterator[Record]:
    last = None
    while page := client.link.read(lambda store: store.scan(state, queue, last, size, parts)):  # noqa: B023
        yield from page
        last, size = page[-1], min(size * 4, STEP)


def _records(
    client: Client, which: Filter, states: Sequence[State], parts: Sequence[Part], size: int
) -> Iterator[Record]:
    """Every job in these states and the filter's queue: waiting ones from the front, ended ones from the newest."""
    counts = _overview(client).counts
    for state in states:
        queues = [queue for queue in counts if counts[queue].get(state) and which.queue in (None, queue)]
        lines = [_queue_records(client, state, queue, parts, size // len(queues) + 2) for queue in queues]
        yield from heapq.merge(*lines, key=lambda record: record.position, reverse=state in ENDED)


def _described(client: Client, records: Iterable[Record]) -> list[JobInfo]:
    return [client.describe(record) for record in records]


def jobs(
    which: Filter | None = None,
    *,
    limit: int = 50,
    page: int = 1,
    budget: int | None = None,
    client: Client | None = None,
) -> Page:
    """One page of the jobs that match, having looked at no more than `budget` of them."""
    client, which = api.loaded(client), which or Filter()
    records = _records(client, which, which.states(_ORDER), ["body", "errors"], min(limit, STEP))
    found = list(islice(filter(which.accepts, islice(records, budget)), (page - 1) * limit, page * limit + 1))
    more = len(found) > limit
    return Page(_described(client, found[:limit]), more, complete=more or next(records, None) is None)


def peek(queue: str | None = None, *, limit: int = 10, client: Client | None = None) -> list[JobInfo]:
    """The jobs that run next. With no queue named, those that are not paused take turns, as they do in a worker."""
    client = api.loaded(client)
    names = [queue] if queue else [each.name for each in status(client=client).queues if each.ready and not each.paused]
    size = min(limit // max(len(names), 1) + 1, STEP)
    lines = [_queue_records(client, "ready", name, ["body", "errors"], size) for name in names[:limit]]
    return _described(client, islice((record for turn in zip_longest(*lines) for record in turn if record), limit))


def find(prefix: str, *, client: Client | None = None) -> str:
    """The full id of the one job whose id begins so."""
    client, prefix = api.loaded(client), prefix.strip().lower()
    if options.is_id(prefix):
        return prefix
    found = client.link.read(lambda store: store.find(prefix)) if re.fullmatch("[0-9a-f]{1,31}", prefix) else []
    if len(found) > 1:
        raise JobNotFound(f"{prefix} is ambiguous: {found[0]} and {found[1]} both begin so. Give more of the id.")
    if not found:
        raise not_found(prefix)
    return str(found[0])


def job(job_id: str, *, client: Client | None = None) -> tuple[JobInfo, Any]:
    """One job, by its id or the start of it, and its result."""
    client = api.loaded(client)
    full = find(job_id, client=client)
    if not (record := client.records([full], ["body", "result", "errors"]).get(full)):
        raise not_found(job_id)
    return client.describe(record), bodies.preview_result(record.result)


def count(which: Filter, change: Change | None = None, *, client: Client | None = None) -> int:
    """How many jobs match; with `change`, how many it would reach."""
    client = api.loaded(client)
    states = which.states(_CHANGEABLE[change] if change else STATES)
    if which.parts():
        return sum(map(which.accepts, _records(client, which, states, which.parts(), STEP)))
    counts = _overview(client).counts
    return sum(counts[queue].get(state, 0) for queue in counts if which.queue in (None, queue) for state in states)


def _change(change: Change, which: Filter | Iterable[str] | str, client: Client | None) -> Changed:
    client = api.loaded(client)
    groups: Iterable[tuple[State | None, Iterator[str]]]
    if isinstance(which, Filter):
        # Jobs that are pushed from now on were not in the count that someone agreed to.
        began = _overview(client).now + 1
        records = _records(client, which, which.states(_CHANGEABLE[change]), which.parts(), STEP)
        chosen = (record for record in records if record.pushed <= began and which.accepts(record))
        groups = ((state, (record.id for record in run)) for state, run in groupby(chosen, lambda record: record.state))
    else:
        named = [which] if isinstance(which, str) else which
        groups = [(None, iter(dict.fromkeys([find(prefix, client=client) for prefix in named])))]
    changed = Changed()
    for state, ids in groups:
        # A job that has moved on since it was listed no longer matches, though a cancel should still catch it.
        only = None if change == "cancel" else state
        while step := list(islice(ids, STEP)):
            replies = client.link.write(lambda store, token: store.change(token, change, step, only))  # noqa: B023
            changed.count += replies.count("ok")
            changed.refused |= {
                i: refusal(change, i, reply) for i, reply in zip(step, replies, strict=True) if reply != "ok"
            }
    return changed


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


def _set_paused(queue: str | None, paused: bool, client: Client | None) -> None:
    try:
        name = EVERY_QUEUE if queue is None else options.queue(queue)
    except ValueError as error:
        raise SettingsError(f"The queue {error}.") from None
    api.loaded(client).link.write(lambda store, token: store.pause(token, name, paused))


def pause(queue: str | None = None, *, client: Client | None = None) -> None:
    """Stop workers from claiming from a queue, or from all. Running jobs finish, and pushes go on."""
    _set_paused(queue, True, client)


def resume(queue: str | None = None, *, client: Client | None = None) -> None:
    _set_paused(queue, False, client)


def restart(*, client: Client | None = None) -> None:
    """Have every worker that is now running finish its jobs and exit, for its service manager to start again."""
    api.loaded(client).link.write(lambda store, token: store.restart(token))


def list_schedules(*, client: Client | None = None) -> list[ScheduleStatus]:
    """The schedules of this process's plugins and settings."""
    client = api.loaded(client)
    declared = schedules.every_schedule(client.settings)
    now, cursors = client.link.read(lambda store: store.cursors())
    last_jobs = client.records([cursor.job for cursor in cursors.values()], ())
    found = []
    for each in declared:
        timetable, cursor = each.timetable(client.settings), cursors.get(each.name)
        slot, last = next(timetable.after(now), None), cursor.job if cursor and cursor.job else None
        runs = info.moment(slot) if slot else None, info.moment(cursor.fired) if last else None
        state = last_jobs[last].state if last in last_jobs else None
        found.append(ScheduleStatus(each.name, each.callback, str(timetable), *runs, last, state))
    return found
