"""Carry the id of a web request into the jobs that it pushes, and into the jobs that those push."""

from contextvars import ContextVar

import callq

request_id = ContextVar("request_id", default=None)


@callq.filter("callq/job")
def attach(job):
    return {"request_id": request_id.get(), **job} if request_id.get() else job


@callq.action("callq/before_job")
def restore(job):
    # Each try has a fresh context, so there is nothing to reset.
    request_id.set(job.get("request_id"))
