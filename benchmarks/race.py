"""Race callq against other Python job queues: one worker each, no-op jobs, and the median of interleaved rounds."""

import argparse
import json
import os
import platform
import signal
import sys
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

import postgres
from chart import drain_chart
from lineup import LINEUP
from scenarios import SCENARIO_FOR
from server import server_info, servers
from tables import figures_table, targets_table


def main():
    options = parse_options()
    contenders = [contender for contender in LINEUP if contender.name in options.only]
    with servers(contender.store for contender in contenders) as urls:
        contenders = [contender for contender in contenders if contender.store in urls]
        setup = describe_setup(contenders, urls)
        samples = race(contenders, options.measure, options.rounds, urls)
    results = {
        contender: {measure: median(figures) for measure, figures in row.items()} for contender, row in samples.items()
    }

    print(figures_table(results, options.measure), end="\n\n")
    if targets := targets_table(results):
        print(targets, end="\n\n")
    print(f"Rounds: {options.rounds}.", ", ".join(f"{name} {value}" for name, value in setup.items()))
    if options.json:
        rows = {c.name: {"delivery": c.guarantee, "median": results[c], "rounds": samples[c]} for c in contenders}
        options.json.write_text(json.dumps({"setup": setup, "results": rows}, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(drain_chart(results))


def race(contenders, measures, rounds, urls):
    """Return every round's figure, by contender and measure."""
    scenarios = dict.fromkeys(SCENARIO_FOR[measure] for measure in measures)
    samples = {contender: {measure: [] for measure in measures} for contender in contenders}
    # Everyone runs in each round, so that a slow spell of the machine does not fall on one contender alone.
    for number in range(1, rounds + 1):
        for contender in contenders:
            print(f"Round {number} of {rounds}: {contender.name}", file=sys.stderr)
            figures = {}
            for scenario in scenarios:
                figures |= scenario(contender, urls[contender.store])
            for measure, column in samples[contender].items():
                column.append(figures[measure])
    return samples


def describe_setup(contenders, urls):
    setup = {
        platform.system(): platform.machine(),
        "CPUs": os.cpu_count(),
        "Python": platform.python_version(),
    }
    if "Redis" in urls:
        setup["Redis"] = server_info(urls["Redis"])["redis_version"]
    if "PostgreSQL" in urls:
        setup["PostgreSQL"] = postgres.version(urls["PostgreSQL"])
    for contender in contenders:
        for package in distributions(name=contender.library, path=[*contender.packages, *sys.path]):
            setup.setdefault(contender.library, package.version)
    return setup


def parse_options():
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    add_names_option(parser, "--only", [contender.name for contender in LINEUP])
    add_names_option(parser, "--measure", list(SCENARIO_FOR))
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figures")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the drain rates")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.chart and "drain" not in options.measure:
        parser.error("--chart draws the drain rates, so --measure must include drain")
    # Found now, rather than after minutes of measuring.
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    return options


def add_names_option(parser, flag, known):
    listing = ", ".join(known)

    def parse(text):
        names = text.lower().replace(",", " ").split()
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {listing}; got {text!r}")
        return names

    parser.add_argument(flag, type=parse, default=known, metavar="NAMES", help=f"comma-separated, from: {listing}")


if __name__ == "__main__":
    # Unwind on SIGTERM as on Ctrl-C, so that no worker or server is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except RuntimeError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
