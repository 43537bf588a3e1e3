"""Run one try of a job: check it, import it, call it among its hooks, and say how it ended."""

from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct

from callq import bodies, callables, codec, contexts, durations, hooks, signing
from callq.errors import Fail, JobFailed, Rejected, Retry
from callq.hooks import Steps
from callq.job import Host, Job, Progress, running
from callq.settings import Settings
from callq.tries import Claimed, Failure, Outcome


class Interrupted(BaseException):
    """Raised in a job that must stop. It is no Exception, so that the job's own handlers let it through."""


class Try(Struct, eq=False):
    """One run. Drive `run()` in a fresh context; afterwards, `error` holds what the job raised."""

    claimed: Claimed
    settings: Settings
    host: Host
    report: Callable[[Progress], None] | None = None
    job: Job | None = None
    error: BaseException | None = None

    def run(self) -> Steps[Outcome]:
        started = perf_counter()
        try:
            body, job = self._open()
            try:
                owner, function = self._find(body)
            finally:
                # After the import, which brings in the arguments' own classes; but hooks need them even if it fails.
                self._restore(body, job)
            if isinstance(owner, type) or isinstance(function, type) or hasattr(function, "handle"):
                function = yield from self._bind(owner, function, job)
            if body.from_hook:
                job.args = job.args[: callables.arity(function)]
            if hooks.heard("callq/callable"):
                function = yield from hooks.steps("callq/callable", function, job, filtering=True)
            if hooks.announce("callq/before_job"):
                yield from hooks.steps("callq/before_job", job)
            try:
                value = function(*job.args, **job.kwargs)
                while value is not None and hooks.must_await(value):
                    value = yield value
            except SystemExit as error:
                if error.code not in (0, None):
                    raise
                value = None
            if type(value) is GeneratorType or type(value) is AsyncGeneratorType:
                raise Fail(f"{body.callback} {callables.NO_GENERATORS}.")
        except BaseException as error:
            outcome = yield from self._raised(error)
        else:
            outcome = Outcome("done")
            if hooks.heard("callq/result"):
                value = yield from _guarded("callq/result", value, job, filtering=True)
            if value is not None:
                outcome.result = bodies.dump_result(self.settings, job.id, value)
            if len(self.claimed.body) > bodies.SMALL and "keep_for" not in body.options:
                outcome.spent_body = bodies.spend(self.settings, job.id, self.claimed.body)
            if hooks.announce("callq/after_job"):
                yield from _guarded("callq/after_job", job, value)
        outcome.seconds = perf_counter() - started
        return outcome

    def notify(self, failure: Failure, delay: float | None) -> Steps[Outcome]:
        """Fire the hook for a stored failure: `job_retrying` if there is a delay, else `job_failed`."""
        # The hook must hear of an unreadable job too, with whatever could be read.
        with suppress(Exception):
            self._restore(*self._open())
        claimed = self.claimed
        job = self.job or Job(claimed.id, claimed.queue, bodies.header(claimed.body).callback, [], {}, {}, {})
        error = JobFailed(failure.summary, failure.kind, failure.traceback) if self.error is None else self.error
        name, args = ("callq/job_failed", (error, job)) if delay is None else ("callq/job_retrying", (job, delay))
        if hooks.announce(name):
            yield from _guarded(name, *args)
        return Outcome("done")

    def _open(self) -> tuple[bodies.Body, Job]:
        claimed = self.claimed
        body = bodies.parse(signing.verify(self.settings, "job", claimed.id, claimed.body))
        if body.spent:
            raise Rejected("The job has already run, and its arguments were dropped.")
        self.job = job = Job(
            claimed.id,
            claimed.queue,
            body.callback,
            body.args,
            body.kwargs,
            body.meta,
            body.options,
            claimed.tries + 1,
            self.host,
            self.report,
        )
        running.set(job)
        return body, job

    def _restore(self, body: bodies.Body, job: Job) -> None:
        # `in` would first try the mark as a number, and take twice as long.
        if self.claimed.body.find(codec.TAG_MARK) >= 0:
            job.args, job.kwargs, job.meta, job._options = bodies.restore(body, codec.Decoder(self.settings.allow))

    def _find(self, body: bodies.Body) -> tuple[Any, Any]:
        allow = self.settings.allow
        if body.code is not None:
            return None, codec.Decoder(allow).decode(body.code)
        if allow is not None:
            callables.check_path(body.callback, allow)
        if body.callback not in callables.splits:
            contexts.lasting(lambda context: context.run(callables.resolve, body.callback))
        owner, target = callables.resolve(body.callback)
        if allow is not None:
            # An allowed module also holds whatever it imported.
            callables.check_path(callables.name_of(target), allow)
        return owner, target

    def _bind(self, owner: Any, target: Any, job: Job) -> Steps[Callable[..., Any]]:
        """The method to call on a class, on an instance method's class, or on a job object."""
        if callables.needs_instance(owner, job.callback):
            return getattr((yield from _instance(owner, job)), job.callback.rpartition(".")[2])  # type: ignore[no-any-return]
        if isinstance(target, type):
            target = yield from _instance(target, job)
        elif (
            callable(target) and not hasattr(type(target), "handle") and "handle" not in getattr(target, "__dict__", ())
        ):
            # A mock that stands in for a function has any attribute that is asked for.
            return target  # type: ignore[no-any-return]
        handle = getattr(target, "handle", None)
        if not callable(handle) and not callable(target):
            raise Fail(f"{job.callback} has neither handle() nor __call__, so there is nothing to run.")
        return handle if callable(handle) else target  # type: ignore[no-any-return]

    def _raised(self, error: BaseException) -> Steps[Outcome]:
        from callq import tracebacks

        if isinstance(error, Retry):
            try:
                outcome = Outcome("retry", delay=None if error.delay is None else durations.seconds(error.delay))
            except ValueError as reason:
                error = ValueError(f"Retry's delay {reason}").with_traceback(error.__traceback__)
            else:
                self.error = error
                return outcome
        self.error = error
        if isinstance(error, Interrupted):
            return Outcome("interrupted")
        outcome = Outcome("fail" if isinstance(error, Fail) else "error", failure=tracebacks.describe(error))
        if self.job is not None and hooks.announce("callq/job_exception"):
            yield from _guarded("callq/job_exception", error, self.job)
        outcome.has_listeners = hooks.heard("callq/job_retrying") or hooks.heard("callq/job_failed")
        return outcome


def _instance(cls: type, job: Job) -> Steps[Any]:
    if not hooks.heard("callq/instance"):
        return cls()
    # A class that needs arguments has no default: it is the filter's to build.
    try:
        callables.signature(cls).bind()
    except (TypeError, ValueError):
        default = None
    else:
        default = cls()
    instance = yield from hooks.steps("callq/instance", default, cls, job, filtering=True)
    return cls() if instance is None else instance


def _guarded(name: str, *args: Any, filtering: bool = False) -> Steps[Any]:
    """Run a hook that comes too late to change the outcome. If a filter raises, its first value stands."""
    try:
        return (yield from hooks.steps(name, *args, filtering=filtering, logged=not filtering))
    except BaseException:
        hooks.log_error(name)
        return args[0]
