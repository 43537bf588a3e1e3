"""What is measured, and how. Each scenario returns its figures by name, and raises unless every job ran."""

from statistics import median

from trial import Trial


def throughput(contender, url):
    """Push a backlog, part singly and part in bulk, and only then start the worker."""
    jobs = contender.backlog
    with Trial(contender, url, jobs) as trial:
        push, bulk = trial.push("backlog", min(jobs // 2, 10_000 if contender.store == "Redis" else 2000), jobs)
        with trial.start_worker() as worker:
            times = trial.tally.wait(worker)
    # From the first job to the last, which leaves out the worker's start-up.
    return {"drain": (jobs - 1) / (max(times) - min(times)), "push": push, "bulk": bulk}


def idle(contender, url):
    """Push from a few fresh processes, let a worker run those jobs, then trickle more to it."""
    fresh, warm_up, jobs = 3, 3, 47
    with Trial(contender, url, jobs) as trial:
        # The fastest, as the very first also creates the store and may compile the library.
        startup = min(trial.push("first", number) for number in range(fresh))
        with trial.start_worker() as worker:
            trial.tally.wait(worker, fresh)
            pushed = trial.push("trickle", fresh, jobs)
            started = trial.tally.wait(worker)[fresh:]
            memory = worker.memory()
    waits = [start - push for push, start in zip(pushed, started, strict=True)]
    return {"latency": median(waits[warm_up:]) * 1000, "startup": startup * 1000, "memory": memory / 2**20}


SCENARIO_FOR = {
    "drain": throughput,
    "push": throughput,
    "bulk": throughput,
    "latency": idle,
    "startup": idle,
    "memory": idle,
}
