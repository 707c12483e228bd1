"""How much longer a training step takes beside a loader than beside a list of ready batches.

The step is many small torch calls. Each lets go of the GIL, as the launch of a GPU kernel does, so any
other thread that wants the GIL gets it at once. Short rounds beside the loader and beside the list take
turns in one process, so that a slow spell of the machine falls on both.

A virtual machine's speed still varies by more than a loader costs. So besides the wall clock, this
reports the time for which the step's thread is held up, which the kernel counts exactly. That leaves
out only that the step's own instructions may run slower, as when a worker empties a shared cache.
"""

import os
import sys
import time
from itertools import chain, count, islice, product
from pathlib import Path

import numpy as np
import psutil

from benchmarks.jobs import JOBS, images, tables
from benchmarks.jobs.job import WORKERS
from benchmarks.measure import finish
from benchmarks.report import markdown
from benchmarks.runs import run_module

CASES = [("llm", 20), ("llm", 200), ("imagenet", 20), ("clicks", 20)]
"""Jobs, and steps a second. At 20, llm has too few steps to show a whole cycle of reading ahead."""
ROUND_SECONDS, SECONDS = 0.25, 11
IDLE_NANOSECONDS = 300_000
MOST_WARM_BATCHES = 300
"""More would bring the end of an epoch of clicks into the rounds."""


def ours(job):
    """The job's own pipeline, as tensors."""
    from mploader import Dataset, Loader
    from mploader.runtime.session import Session

    dataset = Dataset(Session.of(JOBS[job].loaders["mploader"]()()).pipeline.given)
    loader = Loader(dataset, WORKERS, output="torch")
    return lambda: loader


def torch_images():
    from torch.utils import data

    from mploader import vision

    crop = vision.RandomResizedCrop(images.SIDE, flip=True)
    paths, rng = sorted(images.root("imagenet").glob("*/*.jpg")), np.random.default_rng(0)

    class Images(data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return crop(paths[index].read_bytes(), rng), int(paths[index].parent.name)

    loader = data.DataLoader(
        Images(), images.BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
    )
    return lambda: loader


def torch_clicks():
    """Arrays go through the pipe, which takes less time than 19 tensors through shared memory."""
    import torch
    from pyarrow import parquet
    from torch.utils import data

    def read(kind, size):
        for path in tables.files(kind)[data.get_worker_info().id :: WORKERS]:
            yield from parquet.ParquetFile(path).iter_batches(size, use_threads=False)

    class Clicks(data.IterableDataset):
        def __iter__(self):
            return tables.clicks_loop(read)

    def converted(value):
        if isinstance(value, tuple):
            return tuple(map(converted, value))
        return value if value.dtype.hasobject else torch.from_numpy(value)

    loader = data.DataLoader(
        Clicks(), None, num_workers=WORKERS, persistent_workers=True, collate_fn=dict
    )
    return lambda: ({name: converted(value) for name, value in row.items()} for row in loader)


def with_torch(job):
    if job == "llm":
        return JOBS[job].loaders["torch, sending 16 arrays at once"]()
    return torch_images() if job == "imagenet" else torch_clicks()


LOADERS = {"mploader": ours, "torch": with_torch}


def make_step(rate):
    import torch

    torch.set_num_threads(1)
    values = torch.ones(16)

    def step(calls):
        for _ in range(calls):
            values.mul(2.0)

    def seconds():
        began = time.thread_time()
        step(1000)
        return time.thread_time() - began

    calls = int(1000 / rate / np.median([seconds() for _ in range(25)]))
    return lambda: step(calls)


def run_steps(batches, step):
    """Their number, and their seconds: in all, in `next`, waiting for a core, and waiting for the GIL."""
    totals, schedstat = np.zeros(5), os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def clocks():
        queued = int(os.pread(schedstat, 100, 0).split()[1]) / 1e9
        return time.perf_counter(), time.thread_time(), queued

    asked = time.perf_counter()
    for _batch in batches:  # Which also frees the one before.
        before = clocks()
        step()
        wall, cpu, queued = np.subtract(clocks(), before)
        fetching = before[0] - asked
        totals += 1, fetching + wall, fetching, queued, wall - cpu - queued
        asked = time.perf_counter()
    os.close(schedstat)
    return totals


def until_idle(workers, step):
    """Steps that take no batch, and meet the work that earlier ones have set off."""
    totals, before = np.zeros(5), -np.inf
    while (worked := sum(map(run_time, workers))) > before + IDLE_NANOSECONDS:
        totals, before = totals + run_steps([None], step), worked
    return totals


def run_time(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])


def measure(job, rate, loader, seconds=SECONDS):
    step, start_epoch = make_step(int(rate)), LOADERS[loader](job)
    batches, steps = chain.from_iterable(start_epoch() for _ in count()), ROUND_SECONDS * int(rate)
    ready = list(islice(batches, int(steps)))
    warm = time.perf_counter() + 1  # Chunks are small at first.
    for _ in islice(batches, MOST_WARM_BATCHES):
        if time.perf_counter() > warm:
            break
    workers, rounds = [each.pid for each in psutil.Process().children(recursive=True)], []
    until_idle(workers, step)
    end = time.perf_counter() + float(seconds)
    while time.perf_counter() < end:
        beside = run_steps(islice(batches, len(ready)), step) + until_idle(workers, step)
        alone = run_steps(ready, step)
        excess = beside - alone * beside[0] / alone[0]
        rounds.append((excess[1:] / alone[1]).tolist())
    finish({"rounds": rounds})


def figures(rounds):
    wall, *parts = np.transpose(rounds)
    return [*map(mean_and_error, (wall, sum(parts))), *(f"{part.mean():.2%}" for part in parts)]


def mean_and_error(values):
    return f"{values.mean():.1%} ± {values.std(ddof=1) / len(values) ** 0.5:.1%}"


def table():
    rows = []
    for (job, rate), loader in product(CASES, LOADERS):
        JOBS[job].make_files()
        print(f"{job}, {rate} steps a second: {loader}", file=sys.stderr)
        run = run_module("benchmarks.steps", job, str(rate), loader, allocator=loader != "mploader")
        rows.append([job, loader, str(rate), *figures(run["rounds"])])
    parts = "In `next`", "For a core", "For the GIL"
    return markdown(["Job", "Loader", "Steps a second", "Wall clock", "Held up", *parts], rows, 2)


if __name__ == "__main__":
    measure(*sys.argv[1:])
