"""Time jaxrisk against its peers: print a Markdown table and write JSON."""

import argparse
import json
import math
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from bench import report
from bench.contenders import CONTENDERS, NEWEST, OURS, is_ours, library
from bench.race import Race
from bench.worker import Worker, WorkerError
from bench.workloads import HEADLINE, WORKLOADS, load

# Modules that bring their own baseline, and whose `run()` returns finished rows.
TABLES = ("first", "steps", "risks", "transforms", "models", "guarantees", "ecosystem", "population", "scale")
GROUPS = {name: workload.group for name, workload in WORKLOADS.items()} | {name: name for name in TABLES}
LIBRARIES = sorted({library(name) for name in CONTENDERS})


def _interpreter(text):
    name, _, path = text.partition("=")
    if name not in LIBRARIES or not shutil.which(path):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(LIBRARIES)}, then = and an interpreter")
    # Not resolved: a virtual environment's interpreter is a link that leads out of it.
    return name, os.path.abspath(shutil.which(path))


def _options():
    known = list(dict.fromkeys(["headline", *GROUPS.values(), *GROUPS]))
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"groups or workloads (default: all): {', '.join(known)}")
    parser.add_argument("--json", type=Path, default="out/bench.json", help="default: %(default)s")
    parser.add_argument(
        "--only", action="append", choices=[*LIBRARIES, "peers"], help="time this library alone; repeatable"
    )
    parser.add_argument(
        "--python",
        action="append",
        type=_interpreter,
        default=[],
        metavar="LIBRARY=PATH",
        help="the interpreter of a peer that has its own environment, as intel and rehline do, or, for "
        f"{NEWEST}, of jaxrisk with another JAX; repeatable",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
    return options


def _wanted(contender, only):
    return not only or library(contender) in only or ("peers" in only and not is_ours(contender))


def _note(record, text):
    if text not in record["notes"]:
        record["notes"].append(text)


def _run_fit(name, options, record):
    workload = WORKLOADS[name]
    ours = (OURS, NEWEST) if NEWEST in dict(options.python) else (OURS,)
    contenders = [c for c in (*ours, *workload.peers) if _wanted(c, options.only)]
    if not contenders:
        return []
    try:
        problem = load(name)
    except FileNotFoundError as error:
        _note(record, f"Skipped {name}: {error}")
        return []
    race = Race(problem, dict(options.python), workload.apart)
    results = race.run(contenders)
    for result in results:
        home = library(result.contender)
        if result.machine:
            record["machines"][home] = result.machine
        if result.outcome == "missing":
            _note(record, f"Skipped {home}: not installed. Install it, or pass --python {home}=PATH")
        if result.error:
            record["failed"] |= is_ours(result.contender)
            _note(record, f"{result.contender} failed on {name}: {result.error}")
    record["fits"][name] = {
        "shape": problem.x.shape,
        "target": problem.target,
        "best_objective": _finite(race.best),
        "results": [{k: _finite(v) for k, v in asdict(r).items() if k != "machine"} for r in results],
    }
    return report.fit_rows(name, results, workload.apart)


def _finite(value):
    """JSON has no infinity."""
    return None if value == math.inf else value


def _run_table(name, options, record):
    if not _wanted(OURS, options.only):
        return []
    try:
        with Worker(dict(options.python).get(OURS, sys.executable)) as worker:
            rows = worker.ask("table", name)
            record["machines"][OURS] = worker.ask("describe")
    except WorkerError as error:
        record["failed"] = True
        _note(record, f"{name} failed: {error}")
        return []
    return rows


def main():
    options = _options()
    record = {"rows": [], "means": {}, "fits": {}, "machines": {}, "notes": [], "failed": False}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(report.header(), flush=True)
    for name, group in GROUPS.items():
        if options.names and not {name, group, name in HEADLINE and "headline"} & set(options.names):
            continue
        for row in (_run_table if name in TABLES else _run_fit)(name, options, record):
            record["rows"].append(row | {"group": group})
            print(report.line(row), flush=True)
        record["means"] = report.geometric_means(record["rows"])
        # After every workload, so that an interrupted run keeps what it measured.
        options.json.write_text(json.dumps(record, indent=1) + "\n")
    print(report.footer(record))
    return int(record["failed"])


if __name__ == "__main__":
    sys.exit(main())
