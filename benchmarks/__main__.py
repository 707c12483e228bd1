"""Runs workloads beside other loaders, each run in a process of its own, and prints tables."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import report, workloads
from benchmarks.loaders import BASIC, LOADERS, SHAPES

OFFLINE = Path(__file__).parent.parent / "scripts" / "offline"


def names(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(
                f"{', '.join(unknown)}: choose from {', '.join(known)}"
            )
        return text.split(",")

    return parse


def measure(workload, module, variant, share):
    command = [sys.executable, "-m", "benchmarks.measure", workload, module, variant, str(share)]
    result = subprocess.run(
        [OFFLINE, *command] if "ray" in module else command,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable},
    )
    if result.returncode:
        sys.exit(f"{module} ({variant}) failed on {workload}:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def run_workload(workload, loaders, repeats):
    entries = [
        (name, variant, LOADERS[name].shares.get(workload, 1))
        for name in loaders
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


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=names(workloads.WORKLOADS), default=[*BASIC, *SHAPES])
    add("--loaders", type=names(LOADERS), default=list(LOADERS))
    add("--runs", type=int, default=3, help="the median of so many is reported; default 3")
    add("--json", type=Path, help="also write every run's figures to this file")
    add("--chart", type=Path, help="also draw the headline chart, as SVG")
    options = parser.parse_args()
    workloads.make_photos()
    runs = []
    for workload in options.workloads:
        for run in run_workload(workload, options.loaders, options.runs):
            runs.append(run)
            if options.json:
                options.json.write_text(json.dumps(runs, indent=1))
    print(report.tables(runs))
    if options.chart:
        options.chart.write_text(report.chart(runs))


main()
