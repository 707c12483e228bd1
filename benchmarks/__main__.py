"""Runs workloads beside other loaders, each run in a process of its own, and prints tables."""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import report, steps, trace, workloads
from benchmarks.jobs import JOBS, tokens
from benchmarks.loaders import BASIC, LOADERS, SHAPES
from benchmarks.rivals import compare
from benchmarks.runs import OFFLINE, run_module


def names(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(
                f"{', '.join(unknown)}: choose from {', '.join(known)}"
            )
        return text.split(",")

    return parse


QUICK = ["imagenet", "llm", "shards", "csv", "parquet", "blocks", "mixed", "clicks", "tfrecord"]
TABLES = ["ranks", "lanes", "shares", "mixtures", "balance", "padding", "coordinator"]


def library(loader):
    """All forms of a peer are named for it: "torch", and "torch, sending arrays"."""
    return loader.partition(",")[0]


LIBRARIES = sorted({*LOADERS, *(library(name) for job in JOBS.values() for name in job.loaders)})


def print_table(name):
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    both_backends = [[*command, "local"], [OFFLINE, *command, "ray"]]
    for each in both_backends if name == "coordinator" else [command]:
        print(
            f"\n{' '.join(each[each.index('-m') + 1 :]).removeprefix('benchmarks.')}:", flush=True
        )
        if status := subprocess.call(each, env=os.environ | {"PYTHON": sys.executable}):
            sys.exit(status)


def measure(workload, module, variant, share):
    is_ours = module.startswith(("ours", "dropin"))
    arguments = "benchmarks.measure", workload, module, variant, str(share)
    return run_module(*arguments, allocator=not is_ours)


def run_workload(workload, loaders, repeats):
    entries = [
        (name, variant, LOADERS[name].share(workload, variant))
        for name in LOADERS
        if name in loaders
        for variant, suited in LOADERS[name].variants.items()
        if workload in suited
    ]
    known = {
        share: measure(workload, "plain", "reference", share) for share in {e[2] for e in entries}
    }
    # Loaders take turns, so that a slow spell of the machine does not fall on just one.
    for name, variant, share in entries * repeats:
        print(f"{workload}: {name}, {variant}", file=sys.stderr)
        run = measure(workload, LOADERS[name].module, variant, share)
        if run["checksum"] != known[share]["checksum"]:
            sys.exit(f"{name} ({variant}) delivered other data than a plain loop on {workload}")
        yield {"workload": workload, "loader": name, "variant": variant} | run


def run_job(job, loaders, repeats):
    job.make_files()
    names = [name for name in job.loaders if library(name) in ("mploader", *loaders)]
    totals = set()
    for name in names * repeats:
        print(f"{job.name}: {name}", file=sys.stderr)
        run = run_module("benchmarks.jobs.measure", job.name, name, allocator=name != "mploader")
        totals.add((run["elements"], run["checksum"]))
        if job.same_data and len(totals) > 1:
            sys.exit(f"the loaders delivered different data on {job.name}: {totals}")
        yield {"workload": job.name, "loader": name, "variant": "default"} | run


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=names([*JOBS, *workloads.WORKLOADS]))
    add("--quick", action="store_true", help="one run of the main jobs, in under five minutes")
    add("--steps", action="store_true", help="how much a loader slows a step, in two minutes")
    add("--trace", action="store_true", help="what tracing a step costs, in about a minute")
    add("--rivals", action="store_true", help="llm shuffled and resumed, beside other loaders")
    add("--files", type=int, default=tokens.FILES, help="of 6 MiB each, for --rivals")
    add("--tables", type=names(TABLES), help=f"other published tables: {','.join(TABLES)}")
    add(
        "--loaders", type=names(LIBRARIES), default=LIBRARIES, help="only these, in all their forms"
    )
    add("--workers", type=int, default=2, help="in the whole jobs, for every loader that has any")
    add("--runs", type=int, help="the median of so many is reported; default 3")
    add("--json", type=Path, help="also write every run's figures to this file")
    add("--chart", type=Path, help="also draw the whole jobs, as SVG")
    options = parser.parse_args()
    chosen = options.workloads or (QUICK if options.quick else [*JOBS, *BASIC, *SHAPES])
    repeats = options.runs or (1 if options.quick else 3)
    os.environ["BENCH_WORKERS"] = str(options.workers)
    if options.tables:
        for name in options.tables:
            print_table(name)
        return
    if options.rivals:
        table, runs = compare.table(
            lambda name: library(name) in options.loaders, repeats, options.files
        )
        print(table)
        if options.json:
            options.json.write_text(json.dumps(runs, indent=1))
        return
    if options.trace:
        print(trace.table(repeats))
        return
    workloads.make_photos()
    if options.steps:
        print(steps.table())
        return
    runs = []
    for workload in chosen:
        run_all = (
            partial(run_job, JOBS[workload])
            if workload in JOBS
            else partial(run_workload, workload)
        )
        for run in run_all(options.loaders, repeats):
            runs.append(run)
            if options.json:
                options.json.write_text(json.dumps(runs, indent=1))
    print(report.tables(runs))
    if options.chart:
        options.chart.write_text(report.chart(runs))


main()
