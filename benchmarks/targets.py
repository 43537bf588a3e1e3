"""What callq aims for, as ratios of its figure to the best among some of its peers."""

from dataclasses import dataclass

from lineup import LINEUP

RATES = {"drain", "push", "bulk"}  # More is better. For the other measures, less is.

PEERS = [contender for contender in LINEUP if contender.library != "callq"]
ON_REDIS = [peer for peer in PEERS if peer.store == "Redis"]
ON_SQLITE = [peer for peer in PEERS if peer.store == "SQLite"]
ACKNOWLEDGING = [peer for peer in ON_REDIS if peer.acknowledges]
CELERY = [peer for peer in PEERS if peer.name == "celery"]
PGQUEUER = [peer for peer in PEERS if peer.name == "pgqueuer"]
PROCRASTINATE = [peer for peer in PEERS if peer.name == "procrastinate"]


@dataclass(frozen=True)
class Target:
    title: str
    name: str  # Which of callq's rows.
    measure: str
    rivals: list
    goal: float | None = None  # None: the ratio is only shown.

    def compare(self, results):
        """Return the best rival and callq's ratio to it, or None if either side did not run."""
        figures = {contender: row[self.measure] for contender, row in results.items() if self.measure in row}
        ours = [figure for contender, figure in figures.items() if contender.name == self.name]
        rivals = [rival for rival in self.rivals if rival in figures]
        if not ours or not rivals:
            return None
        best = (max if self.measure in RATES else min)(rivals, key=figures.get)
        return best, ours[0] / figures[best]

    def met_by(self, ratio):
        return ratio >= self.goal if self.measure in RATES else ratio <= self.goal


TARGETS = [
    Target("Drain on Redis", "callq", "drain", ON_REDIS, 10),
    Target("Drain on Redis, one job per claim", "callq-single", "drain", ON_REDIS, 1.3),
    Target("Push on Redis", "callq", "push", ON_REDIS, 1.25),
    Target("Bulk push on Redis", "callq", "bulk", ON_REDIS, 8),
    Target("Push to start on Redis", "callq", "latency", ACKNOWLEDGING, 1),
    Target("Import and first push on Redis", "callq", "startup", ON_REDIS, 1.1),
    Target("Idle memory on Redis", "callq", "memory", CELERY, 1),
    Target("Drain on SQLite", "callq-sqlite", "drain", ON_SQLITE, 10),
    Target("Push on SQLite", "callq-sqlite", "push", ON_SQLITE),
    Target("Bulk push on SQLite", "callq-sqlite", "bulk", ON_SQLITE),
    Target("Push to start on SQLite", "callq-sqlite", "latency", ON_SQLITE),
    Target("Import and first push on SQLite", "callq-sqlite", "startup", ON_REDIS, 0.5),
    Target("Idle memory on SQLite", "callq-sqlite", "memory", CELERY, 1),
    Target("Drain on PostgreSQL", "callq-postgres", "drain", PGQUEUER, 1),
    Target("Drain on PostgreSQL", "callq-postgres", "drain", PROCRASTINATE, 10),
]
