"""One run of one loader on one job, in this process. Prints its figures as JSON."""

import sys
import time

from benchmarks.jobs import JOBS
from benchmarks.measure import PeakMemory, cpu_seconds, finish


def main(name, loader):
    job, began = JOBS[name], time.perf_counter()
    start_epoch = job.loaders[loader]()
    first, elements, checksum, memory = None, 0, 0, PeakMemory()
    for batch in start_epoch():
        first = first or time.perf_counter() - began
        count, total = job.tally(batch)
        elements, checksum = elements + count, checksum + total
        memory.sample()
    cpu, began = cpu_seconds(), time.perf_counter()
    for _ in start_epoch():
        pass
    timed = {"seconds": time.perf_counter() - began, "cpu": cpu_seconds() - cpu, "wait": None}
    finish(
        timed
        | {"first_batch": first, "elements": elements, "checksum": checksum, "pss": memory.peak}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
