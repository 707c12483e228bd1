"""One run of one loader on one workload, in this process. Prints its figures as JSON."""

import dataclasses
import importlib
import json
import os
import sys
import time
import zlib
from contextlib import suppress

import numpy as np
import psutil

from benchmarks import workloads

PAGE = 4096
SLOW_SINGLES = 10_000
"""For loaders that send a message per element, an epoch of the full length would take minutes."""


def arrays(batch):
    if isinstance(batch, dict):
        batch = [batch[key] for key in sorted(batch)]
    return [np.asarray(part) for part in (batch if isinstance(batch, (tuple, list)) else [batch])]


def checksums(work, batch):
    """One for each element, whatever its batch and padding."""
    parts = arrays(batch) if work.batch else [part[None] for part in arrays(batch)]
    if work.shape == "text":
        return [zlib.crc32(row[row > 0].tobytes()) for row in parts[0]]
    parts = [part.astype(np.int64) if part.dtype.kind == "i" else part for part in parts]
    return [zlib.crc32(b"".join(p.tobytes() for p in row)) for row in zip(*parts, strict=True)]


def over_family(read):
    """The sum of `read` over this process and all its descendants."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += read(process)
    return total


def cpu_seconds():
    return over_family(lambda process: sum(process.cpu_times()[:4]))


def first_epoch(work, start_epoch, began):
    """Not timed, apart from its first batch: checks the data and samples memory."""
    first, sums, peak, next_sample, large = None, [], 0, 0, False
    for batch in start_epoch():
        first = first or time.perf_counter() - began
        sums += checksums(work, batch)
        large = large or arrays(batch)[0].nbytes > 1 << 20
        if (now := time.perf_counter()) > next_sample:
            peak = max(peak, over_family(lambda process: process.memory_full_info().pss))
            next_sample = now + max(0.1, 10 * (time.perf_counter() - now))
    # Loaders shuffle and split files in their own ways, so those orders cannot be compared.
    compared = sums[:SLOW_SINGLES] if work.batch is None else sums
    compared = compared if work.shape == "map" else sorted(compared)
    checksum = zlib.crc32(np.array(compared).tobytes())
    return {"first_batch": first, "elements": len(sums), "checksum": checksum, "pss": peak}, large


def timed_epoch(work, start_epoch, large):
    steps, stepping = 0, 0.0
    cpu, began = cpu_seconds(), time.perf_counter()
    for batch in start_epoch():
        if large:
            np.asarray(batch).reshape(-1).view(np.uint8)[::PAGE].sum()
        if work.step_seconds:
            step_began = time.perf_counter()
            while time.perf_counter() < step_began + work.step_seconds:
                pass
            steps, stepping = steps + 1, stepping + time.perf_counter() - step_began
    seconds = time.perf_counter() - began
    wait = (seconds - stepping) / steps if steps else None
    return {"seconds": seconds, "cpu": cpu_seconds() - cpu, "wait": wait}


def main(name, module, variant):
    work = workloads.WORKLOADS[name]
    if work.batch is None and module not in ("ours", "plain"):
        work = dataclasses.replace(work, count=SLOW_SINGLES)
    loader = importlib.import_module(f"benchmarks.loaders.{module}")
    {"table": workloads.table, "text": workloads.source_files}.get(work.shape, int)()
    began = time.perf_counter()
    start_epoch = loader.build(work, variant)
    result, large = first_epoch(work, start_epoch, began)
    result |= timed_epoch(work, start_epoch, large)
    print("\n" + json.dumps(result), flush=True)
    # Some loaders hang or complain when left to shut down, which is not what is measured here.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
