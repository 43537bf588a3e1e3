"""The kinds of store: which URL means which, and what each can do. Nothing here imports a driver."""

import re
from typing import NamedTuple

from callq.errors import InvalidJob, Unsupported
from callq.options import DEFAULT_PRIORITY
from callq.stores.contract import NewJob


class Kind(NamedTuple):
    """`module` has `connector(address)`, which checks the address and returns a maker of stores."""

    title: str
    module: str
    schemes: tuple[str, ...]
    # Whether it knows jobs by id. If not, it is a Broker.
    is_store: bool = True
    in_transactions: bool = False
    priorities: range = range(-(2**31), 2**31)
    # The biggest job, in bytes, if that can be less than `max_job_size`.
    max_size: int | None = None
    # What "namespace-queue" must match, and that in words.
    names: tuple[str, str] | None = None


_REDIS = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster", "memory")
KINDS = [
    Kind("Redis", "redis.connect", _REDIS),
    Kind("SQLite", "sql.sqlite", ("sqlite", "sync"), in_transactions=True),
    Kind("PostgreSQL", "sql.postgres", ("postgresql", "postgres"), in_transactions=True),
    Kind("MySQL", "sql.mysql", ("mysql", "mariadb"), in_transactions=True),
    Kind(
        "beanstalkd",
        "beanstalkd",
        ("beanstalkd",),
        is_store=False,
        max_size=60_000,
        names=(r"(?!-)[A-Za-z0-9+/;.$_()-]{1,200}", 'at most 200 letters, digits or "-+/;.$_()"'),
    ),
    Kind(
        "SQS",
        "sqs",
        ("sqs",),
        is_store=False,
        priorities=range(DEFAULT_PRIORITY, DEFAULT_PRIORITY + 1),
        max_size=1_000_000,
        names=(r"[A-Za-z0-9_-]{1,72}", 'at most 72 letters, digits, "-" or "_"'),
    ),
]
BY_SCHEME = {scheme: kind for kind in KINDS for scheme in kind.schemes}


def lacking(kind: Kind, feature: str, having: str = "is_store") -> Unsupported:
    others = ", ".join(other.title for other in KINDS if getattr(other, having))
    return Unsupported(f"{kind.title} does not support {feature}. These stores do: {others}.")


def check(kind: Kind, namespace: str, callback: str, job: NewJob) -> None:
    """Refuse, at the push, a job that a Broker could not honour."""
    if rules := job.rules:
        asked = {
            "debounce": rules.debounce,
            "unique": rules.unique,
            "throttle": rules.throttle,
            "depends_on": rules.parents,
            "expires_in": rules.expires_in is not None,
            "keep_for": rules.keep,
        }
        for feature in filter(asked.get, asked):
            raise lacking(kind, feature)
    if job.priority not in kind.priorities:
        raise lacking(kind, "priority")
    if kind.max_size and len(job.body) > kind.max_size:
        raise InvalidJob(
            f"Cannot push {callback}: the job is {len(job.body):,} bytes, and {kind.title} takes {kind.max_size:,}. "
            "Keep the data elsewhere and pass its key."
        )
    if kind.names and not re.fullmatch(kind.names[0], name := f"{namespace}-{job.queue}"):
        raise InvalidJob(
            f'Cannot push {callback}: on {kind.title} its queue is named "{name}", which must be {kind.names[1]}. '
            "Rename the queue or the namespace."
        )
