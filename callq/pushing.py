"""One push: the hooks around it, and the calls that store its jobs."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from callq import drafts, hooks
from callq.drafts import Draft
from callq.errors import InvalidJob, StoreError
from callq.handle import Handle
from callq.stores.contract import NewJob, Write, in_calls
from callq.stores.refusals import unknown_parent

if TYPE_CHECKING:
    from callq.client import Client


def plain_write(store: Any, token: str, jobs: Sequence[NewJob]) -> dict[int, str]:
    return store.push(token, jobs)  # type: ignore[no-any-return]


_announced: set[str] = set()
# The sends that a filter is holding back, as for a commit, by their jobs' ids.
_held: WeakValueDictionary[str, object] = WeakValueDictionary()


def announce_default_store(path: str) -> None:
    if path not in _announced and sys.stderr:
        _announced.add(path)
        print(f"callq: jobs go to SQLite in {path}. For Redis, set CALLQ_URL=redis://localhost:6379/0", file=sys.stderr)


class Push:
    """Checks every job when it is made. `send` stores them."""

    def __init__(self, client: "Client", jobs: Iterable[Any], keywords: Mapping[str, Any], write: Write) -> None:
        self._client = client
        self._write = write
        self._drafts: list[Draft] = []
        settings, filtered = client.settings, hooks.heard("callq/job")
        is_limited = not client.link.address.kind.is_store
        for job in jobs:
            spec = job
            try:
                spec = drafts.as_dict(job, keywords)
                draft = drafts.draft(_filter(spec) if filtered else spec, settings)
                if is_limited:
                    client.link.read(methodcaller("check", draft))
                self._drafts.append(draft)
            except Exception as error:
                hooks.fire("callq/push_exception", error, spec, logged=True)
                if self._drafts and isinstance(error, InvalidJob):
                    raise InvalidJob(f"jobs[{len(self._drafts)}]: {error} No job was stored.") from None
                raise
        self.handles = [Handle(client, draft.id) for draft in self._drafts]

    def send(self) -> list[Handle]:
        together: Sequence[int] = range(len(self._drafts))
        wrapped = []
        if hooks.announce("callq/before_push", len(together)) or hooks.heard("callq/send"):
            sends = [self._wrap(index) for index in together]
            together = [index for index, send in enumerate(sends) if send is None]
            wrapped = [send for send in sends if send]
        self._store(together)
        for send in wrapped:
            send()
        return self.handles

    def _wrap(self, index: int) -> Callable[[], object] | None:
        """Run the hooks that come before the store. Returns what a filter put in place of the send, if one did."""
        job, own = self._drafts[index].view(), partial(self._store, [index])
        try:
            hooks.run("callq/before_push", job)
            # A push in the application's transaction, or a schedule's, must be written now or not at all.
            send = hooks.apply("callq/send", own, job) if self._write is plain_write else own
            if not callable(send):
                raise InvalidJob(f'Cannot push {job.callback}: a "callq/send" filter must return something to call.')
            if send is not own:
                self._check_parents([index])
                _held[job.id] = own
        except Exception as error:
            hooks.fire("callq/push_exception", error, job, logged=True)
            raise
        return None if send is own else send

    def _store(self, indexes: Sequence[int]) -> None:
        client, every = self._client, self._drafts
        if client.link.address.is_default and indexes:
            announce_default_store(client.link.address.path[1:])
        if client.link.address.scheme == "sync":
            from callq import sync

            steps = [(every[index], partial(self._call, [index]), partial(self._stored, [index])) for index in indexes]
            sync.run(client, steps)
            return
        calls = [indexes] if len(indexes) == 1 else list(in_calls(indexes, lambda index: len(every[index].body)))
        # The application's transaction may hold parents that no other connection sees, and it can be rolled back.
        if len(calls) > 1 and self._write is plain_write:
            self._check_parents(indexes)
        for run in calls:
            self._call(run)
            self._stored(run)

    def _check_parents(self, indexes: Sequence[int]) -> None:
        """A store checks them too, but too late for a send that is held back, or that follows one already stored."""
        rules = filter(None, (self._drafts[index].rules for index in indexes))
        parents = list({parent for each in rules for parent in each.parents if parent not in _held})
        known = self._client.records(parents, ()) if parents else {}
        for parent in parents:
            if parent not in known:
                raise unknown_parent(parent)

    def _call(self, indexes: Sequence[int]) -> None:
        while indexes:
            batch = [self._drafts[index] for index in indexes]
            try:
                twins = self._client.link.write(lambda store, token: self._write(store, token, batch))  # noqa: B023
            except Exception as error:
                if isinstance(error, StoreError):
                    error.args = (f"{error} {self._fate(indexes, error.maybe_stored)}",)
                for draft in batch:
                    hooks.fire("callq/push_exception", error, draft.view(), logged=True)
                raise
            indexes = [indexes[at] for at, twin in twins.items() if self._meet_twin(indexes[at], twin)]

    def _meet_twin(self, index: int, twin: str) -> bool:
        """Take the twin's id. Returns whether to go again: a debounced job replaces its twin under that id."""
        draft, handle = self._drafts[index], self.handles[index]
        handle.id, handle.duplicate = twin or drafts.new_id(), bool(twin)
        if draft.rules and draft.rules.debounce:
            draft.rename(handle.id, self._client.settings)
            return True
        return False

    def _fate(self, indexes: Sequence[int], maybe: bool) -> str:
        if len(self._drafts) == 1:
            return f"The job may have been stored, as {self._drafts[0].id}." if maybe else "The job was not stored."
        doubt = f", the next {len(indexes):,} may have been stored," if maybe else ""
        return (
            f"Of {len(self._drafts):,} jobs, the first {indexes[0]:,} were stored{doubt} and the rest were not stored."
        )

    def _stored(self, indexes: Sequence[int]) -> None:
        observer = self._client.link.observer
        if not observer and not hooks.heard("callq/after_push"):
            hooks.announce("callq/after_push", len(indexes))
            return
        for index in indexes:
            draft, handle = self._drafts[index], self.handles[index]
            if not handle.duplicate or (draft.rules and draft.rules.debounce):
                if observer:
                    observer(draft)
                hooks.fire("callq/after_push", draft.view(), logged=True)


def _filter(spec: dict[Any, Any]) -> dict[Any, Any]:
    # A filter may edit the job in place, and the caller may push the same dict again.
    copy = {key: type(value)(value) if type(value) in (list, dict) else value for key, value in spec.items()}
    filtered = hooks.apply("callq/job", copy)
    if not isinstance(filtered, dict):
        raise InvalidJob(f'A "callq/job" filter returned {type(filtered).__name__}. It must return the job\'s dict.')
    return filtered
