"""The requests that change something, and the question that comes before them."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs
from starlette.responses import JSONResponse, Response

from callq import admin
from callq.text import jobs_text, queue_text
from callq.tries import ENDED, WAITING, State
from callq.web import access, queries
from callq.web.queries import Refusal
from callq.web.search import Search
from callq.web.visit import Visit


class Verb(NamedTuple):
    apply: Callable[..., admin.Changed]
    states: tuple[State, ...]
    doing: str
    did: str
    warning: str


_GONE = "This cannot be undone. Results and errors go too, and dependent jobs are cancelled."
VERBS = {
    "retry": Verb(admin.retry, ("failed", "cancelled"), "Retrying", "Retried", "Each runs again, with fresh tries."),
    "cancel": Verb(
        admin.cancel,
        (*WAITING, "running"),
        "Cancelling",
        "Cancelled",
        "A job that is running is ended, and dependent jobs are cancelled too.",
    ),
    "delete": Verb(admin.delete, (*WAITING, *ENDED), "Deleting", "Deleted", _GONE),
    "purge": Verb(
        admin.delete,
        WAITING,
        "Purging",
        "Deleted",
        "This cannot be undone. Running and ended jobs stay, and dependent jobs are cancelled.",
    ),
}


def offered(state: State | None) -> list[str]:
    """The changes that make sense for jobs in this state, or in any."""
    return [name for name in ("retry", "cancel", "delete") if state is None or state in VERBS[name].states]


def _verb(visit: Visit) -> tuple[str, Verb]:
    name = visit.request.path_params["verb"]
    if name not in VERBS:
        raise Refusal(404, "There is no such page.")
    return name, VERBS[name]


def _reach(visit: Visit, name: str) -> admin.Filter:
    """The request's filter, with its states spelt out."""
    which, states = visit.query.filter(), VERBS[name].states
    if which.state and which.state not in states:
        raise queries.expected("state", f"one of {', '.join(states)} to {name}", str(which.state))
    # A cancelled job was stopped on purpose, so it is retried only when asked for by name.
    reach = structs.replace(which, state=which.states(["failed"] if name == "retry" else states))
    if list(reach.states(())) != ["failed"]:
        visit.site.client.link.need("changing jobs that have not failed")
    return reach


def confirm(visit: Visit) -> Response:
    name, verb = _verb(visit)
    values = {"name": name, "verb": verb}
    if job_id := visit.query.job_id():
        job = admin.job(job_id, client=visit.site.client)[0]
        return visit.page("confirm", 200, **values, job=job, count=1, search=None, fields={"id": job_id})
    reach = admin.so_far(_reach(visit, name), client=visit.site.client)
    search = Search(visit.site.client, reach)
    fields = queries.fields(visit.query.filter()) | {"all": "yes", "as_of": reach.as_of}
    return visit.page("confirm", 200, **values, job=None, count=search.count(), search=search, fields=fields, to=reach)


def _told(visit: Visit, notice: str, page: str = "", code: int = 200) -> Response:
    if visit.site.access.is_token(access.bearer(visit.request)):
        return JSONResponse({"message": notice or visit.site.bulk.notice}, code)
    return visit.redirect(page or visit.query.destination(), notice)


def _outcome(verb: Verb, changed: admin.Changed) -> str:
    text = f"{verb.did} {jobs_text(changed.count)}."
    if not changed.refused:
        return text
    reason = next(iter(changed.refused.values()))
    if not changed.count and len(changed.refused) == 1:
        return reason
    return f"{text} Left {jobs_text(len(changed.refused))} unchanged. The first: {reason}"


def change(visit: Visit) -> Response:
    (name, verb), client = _verb(visit), visit.site.client
    if job_id := visit.query.job_id():
        changed = verb.apply(job_id, client=client)
        # A Broker forgets a job's id once it is no longer failed.
        is_gone = changed.count and (verb.apply is admin.delete or not visit.is_store)
        page = "/jobs" if is_gone and visit.query.destination().startswith("/jobs/") else ""
        return _told(visit, _outcome(verb, changed), page, 200 if changed.count else 409)
    # A request that has lost its id must not turn into one for every job.
    if visit.query.get("all") != "yes":
        raise Refusal(400, 'Give a job\'s "id", or "all=yes" for all the jobs that match.')
    reach = _reach(visit, name)
    outcome = visit.site.bulk.run(f"{verb.doing} jobs", lambda: _outcome(verb, verb.apply(reach, client=client)))
    return _told(visit, outcome or "", code=200 if outcome else 202)


def pause(visit: Visit) -> Response:
    admin.pause(queue := visit.query.queue(), client=visit.site.client)
    return _told(visit, f"Paused {queue_text(queue)}. Running jobs finish, and pushes go on.")


def resume(visit: Visit) -> Response:
    admin.resume(queue := visit.query.queue(), client=visit.site.client)
    return _told(visit, f"Resumed {queue_text(queue)}.")


def run_schedule(visit: Visit) -> Response:
    name, client = visit.query.get("name", ""), visit.site.project
    if name not in [each.name for each in admin.list_schedules(client=client)]:
        raise queries.expected("name", "the name of a schedule", name)
    handle = admin.run_schedule(name, client=client)
    return _told(visit, f'Pushed the job of "{name}".', f"/jobs/{handle.id}")
