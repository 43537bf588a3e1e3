"""The kinds of store: which URL means which, and what each can do. Nothing here imports a driver."""

from typing import NamedTuple

from callq.errors import Unsupported
from callq.options import DEFAULT_PRIORITY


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
