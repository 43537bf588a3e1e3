"""A worker's count of its tries: for its own reports, and for the store's figures."""

from collections import Counter

from callq.stores.contract import Figure, Reply, Series
from callq.text import storable
from callq.worker.events import Settled


class Tallies:
    def __init__(self) -> None:
        # Since the start, by the state that each try left its job in.
        self.counts: Counter[str] = Counter()
        # Since the last `take`: for a queue, a callback and an ending, the tries and their run and wait times.
        self._sums: dict[tuple[str, str, str], list[float]] = {}

    def add(self, stored: list[Settled], reply: Reply) -> None:
        counts, all_sums, overruled = self.counts, self._sums, reply.overruled
        # A try is settled within milliseconds of its end, so the store's clock now stands for its clock then.
        ended = reply.now
        for task, outcome, asked in stored:
            job = task.job
            state = overruled.get(job.id, asked.state) if overruled else asked.state
            counts[state] += 1
            if asked.used_try or state == "failed":
                key = job.queue, task.header.callback, state
                sums = all_sums.get(key) or all_sums.setdefault(key, [0, 0, 0])
                sums[0] += 1
                sums[1] += outcome.seconds
                if (waited := ended - outcome.seconds * 1000 - job.ready_at) > 0:
                    sums[2] += waited

    def take(self) -> list[Figure]:
        figures: dict[tuple[Series, str], Figure] = {}
        for (queue, callback, state), (tries, seconds, waited) in self._sums.items():
            if state in ("done", "scheduled", "failed"):
                names: dict[Series, str] = {"minute": "", "hour": _short(callback), "total": queue}
                for key in names.items():
                    figure = figures.setdefault(key, Figure(*key))
                    figure.done += int(tries) * (state == "done")
                    figure.retried += int(tries) * (state == "scheduled")
                    figure.failed += int(tries) * (state == "failed")
                    figure.run_micros += round(seconds * 1e6)
                    figure.wait_millis += int(waited)
        self._sums = {}
        return list(figures.values())


def _short(callback: str) -> str:
    """As a name that every store takes."""
    return storable(callback.replace("\0", "\\0"), 190)
