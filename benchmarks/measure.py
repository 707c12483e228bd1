"""One run of one loader on one workload, in this process. Prints its figures as JSON."""

import dataclasses
import importlib
import json
import os
import signal
import sys
import time
import zlib
from contextlib import suppress

import numpy as np
import psutil

from benchmarks import workloads

PAGE = 4096


def arrays(batch):
    if isinstance(batch, dict):
        batch = [batch[key] for key in sorted(batch)]
    parts = batch if isinstance(batch, (tuple, list)) else [batch]
    return [np.asarray(part.cpu() if hasattr(part, "cpu") else part) for part in parts]


def checksums(work, batch):
    """One for each element, whatever its batch and padding."""
    if not work.batch:
        return [zlib.crc32(np.asarray(batch["x"]).tobytes(), int(batch["y"]))]
    parts = arrays(batch)
    if work.shape == "text":
        return [zlib.crc32(row[row > 0].tobytes()) for row in parts[0]]
    parts = [part.astype(np.int64) if part.dtype.kind == "i" else part for part in parts]
    # Of a large element, every 61st value.
    rows = [part.reshape(len(part), -1)[:, :: 61 if part[0].size > PAGE else 1] for part in parts]
    return list(
        map(zlib.crc32, np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in rows]))
    )


def over_family(read):
    """The sum of `read` over this process and all its descendants."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += read(process)
    return total


def cpu_seconds():
    return over_family(lambda process: sum(process.cpu_times()[:4]))


class Clocks:
    def __init__(self):
        self._cpu, self._own, self._began = cpu_seconds(), time.process_time(), time.perf_counter()

    def read(self, batches):
        seconds, own = time.perf_counter() - self._began, time.process_time() - self._own
        cpu = cpu_seconds() - self._cpu
        return {"seconds": seconds, "cpu": cpu, "own cpu a batch": own / batches, "wait": None}


class PeakMemory:
    def __init__(self):
        self.peak = self._next_sample = 0

    def sample(self):
        """Not so often that it slows the loader."""
        if (now := time.perf_counter()) > self._next_sample:
            self.peak = max(self.peak, over_family(lambda process: process.memory_full_info().pss))
            self._next_sample = now + max(0.1, 10 * (time.perf_counter() - now))


def first_epoch(work, start_epoch, began):
    """Not timed, apart from its first batch: checks the data and samples memory."""
    first, sums, memory, large = None, [], PeakMemory(), False
    for batch in start_epoch():
        first = first or time.perf_counter() - began
        sums += checksums(work, batch)
        large = large or (bool(work.batch) and arrays(batch)[0].nbytes > 1 << 20)
        memory.sample()
    # Loaders shuffle and split files in their own ways, so those orders cannot be compared.
    compared = sums if work.shape == "map" else sorted(sums)
    checksum = zlib.crc32(np.array(compared).tobytes())
    return {
        "first_batch": first,
        "elements": len(sums),
        "checksum": checksum,
        "pss": memory.peak,
    }, large


def timed_epoch(work, start_epoch, large):
    batches, stepping = 0, 0.0
    clocks = Clocks()
    for batch in start_epoch():
        batches += 1
        if large and not work.on_gpu:
            np.asarray(batch).reshape(-1).view(np.uint8)[::PAGE].sum()
        if work.step_seconds:
            step_began = time.perf_counter()
            while time.perf_counter() < step_began + work.step_seconds:
                pass
            stepping += time.perf_counter() - step_began
    if work.on_gpu:
        batch.sum().item()
    timed = clocks.read(batches)
    return timed | ({"wait": (timed["seconds"] - stepping) / batches} if stepping else {})


def main(name, module, variant, share="1"):
    work = workloads.WORKLOADS[name].part(float(share))
    loader = importlib.import_module(f"benchmarks.loaders.{module}")
    {"table": workloads.table, "text": workloads.source_files}.get(work.shape, id)(work)
    if variant == "reference" and work.ideal:
        work = dataclasses.replace(work, fn=int)  # The same values, without the minute of sleep.
    began = time.perf_counter()
    start_epoch = loader.build(work, variant)
    result, large = first_epoch(work, start_epoch, began)
    if variant != "reference":
        result |= timed_epoch(work, start_epoch, large)
    finish(result)


def finish(result):
    print("\n" + json.dumps(result), flush=True)
    # Some loaders hang or complain when left to shut down, which is not what is measured here.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises when a worker dies.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
