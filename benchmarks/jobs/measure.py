"""One run of one loader on one job, in this process. Prints its figures as JSON."""

import sys
import time

from benchmarks.jobs import JOBS
from benchmarks.measure import Clocks, PeakMemory, finish


def main(name, loader):
    job, began = JOBS[name], time.perf_counter()
    start_epoch = job.loaders[loader]()
    first, elements, checksum, memory = None, 0, 0, PeakMemory()
    for batch in start_epoch():
        first = first or time.perf_counter() - began
        count, total = job.tally(batch)
        elements, checksum = elements + count, checksum + total
        memory.sample()
    timed = Clocks().read(sum(1 for _ in start_epoch()))
    finish(
        timed
        | {"first_batch": first, "elements": elements, "checksum": checksum, "pss": memory.peak}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
