"""Who races, and how each one's worker is started. The rest of its tuning is in its adapter, in contenders/."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

OLD_REDIS = (str(Path(sys.prefix, "old-redis")),)  # See requirements-old-redis.txt.


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    label: str
    library: str
    worker: str  # Arguments to python.
    backlog: int  # Enough for a drain of a second or two.
    store: str = "Redis"
    acknowledges: bool = True  # If not, the job that is running when the worker dies is lost.
    worker_env: dict = field(default_factory=dict)
    packages: tuple = ()  # Folders that come first on the import path.
    needs_tables: bool = False  # If so, its adapter makes them before each trial.

    @property
    def adapter(self):
        return f"contenders.{self.library}_app"

    @property
    def guarantee(self):
        return "at least once" if self.acknowledges else "at most once"


# Workers that poll (Dramatiq, arq, Huey on SQLite) look every 10 ms: far more often than by default, yet no spinning.

CALLQ = "-m callq process"
HUEY = "-m contenders.huey_app"
CELERY = (
    "-m celery --app contenders.celery_app --quiet worker --pool solo --loglevel ERROR"
    " --without-gossip --without-mingle --without-heartbeat"
)
# One thread, as more of them only fight over the GIL.
DRAMATIQ = "-m dramatiq contenders.dramatiq_app --processes 1 --threads 1 --skip-logging"
DRAMATIQ_ENV = {"dramatiq_queue_prefetch": "1000", "dramatiq_worker_timeout": "10"}
RQ = "-m rq.cli worker --url {BENCH_URL} --worker-class rq.SimpleWorker --quiet --disable-job-desc-logging"
TASKIQ = "-m taskiq worker contenders.taskiq_app:broker --workers 1 --no-parse --log-level ERROR --max-prefetch 100"
PGQUEUER = "-m contenders.pgqueuer_app"
PROCRASTINATE = "-m contenders.procrastinate_app"

LINEUP = [
    Contender("callq", "callq", "callq", CALLQ, 100_000),
    Contender("callq-single", "callq, one job per claim", "callq", f"{CALLQ} --batch 1", 12_000),
    Contender("huey", "Huey", "huey", HUEY, 10_000, acknowledges=False),
    Contender("dramatiq", "Dramatiq", "dramatiq", DRAMATIQ, 10_000, worker_env=DRAMATIQ_ENV),
    Contender("taskiq", "Taskiq", "taskiq", TASKIQ, 7_000),
    Contender("celery", "Celery", "celery", CELERY, 3_000),
    Contender("saq", "SAQ", "saq", "-m contenders.saq_app", 3_000, packages=OLD_REDIS),
    Contender("arq", "arq", "arq", "-m contenders.arq_app", 4_000, packages=OLD_REDIS),
    Contender("rq", "RQ", "rq", RQ, 1_000),
    Contender("callq-sqlite", "callq", "callq", CALLQ, 100_000, "SQLite"),
    Contender("huey-sqlite", "Huey", "huey", HUEY, 20_000, "SQLite", acknowledges=False, worker_env={"NO_FSYNC": "1"}),
    Contender("huey-sqlite-fsync", "Huey, consumer syncs too", "huey", HUEY, 3_000, "SQLite", acknowledges=False),
    Contender("callq-postgres", "callq", "callq", CALLQ, 50_000, "PostgreSQL"),
    Contender("pgqueuer", "PgQueuer", "pgqueuer", PGQUEUER, 50_000, "PostgreSQL", needs_tables=True),
    Contender("procrastinate", "Procrastinate", "procrastinate", PROCRASTINATE, 1_000, "PostgreSQL", needs_tables=True),
]
