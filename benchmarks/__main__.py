"""Runs workloads beside other loaders, each run in a process of its own, and prints a table."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import report, workloads
from benchmarks.loaders import LOADERS


def names(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(
                f"{', '.join(unknown)}: choose from {', '.join(known)}"
            )
        return text.split(",")

    return parse


def measure(workload, loader, variant):
    command = [
        sys.executable,
        "-m",
        "benchmarks.measure",
        workload,
        LOADERS[loader].module,
        variant,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{loader} ({variant}) failed on {workload}:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=names(workloads.WORKLOADS), default=list(workloads.WORKLOADS))
    add("--loaders", type=names(LOADERS), default=list(LOADERS))
    add("--runs", type=int, default=3, help="the median of so many is reported; default 3")
    add("--json", type=Path, help="also write every run's figures to this file")
    options = parser.parse_args()
    workloads.make_photos()
    runs = []
    for workload in options.workloads:
        pairs = [(name, v) for name in options.loaders for v in LOADERS[name].variants(workload)]
        # Loaders take turns, so that a slow spell of the machine does not fall on just one.
        for loader, variant in pairs * options.runs:
            print(f"{workload}: {loader}, {variant}", file=sys.stderr)
            labels = {"workload": workload, "loader": loader, "variant": variant}
            runs.append(labels | measure(workload, loader, variant))
            if options.json:
                options.json.write_text(json.dumps(runs, indent=1))
        if len({run["checksum"] for run in runs if run["workload"] == workload}) > 1:
            sys.exit(f"the loaders delivered different data on {workload}")
    print(report.tables(runs))


main()
