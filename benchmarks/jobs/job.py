"""What a job is made of."""

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.workloads import DATA

WORKERS = int(os.environ.get("BENCH_WORKERS", 2))
"""`--workers` sets this variable for the processes of the runs."""


class Job(NamedTuple):
    name: str
    make_files: Callable
    loaders: dict[str, Callable]
    """By name: ours, the peer as it is usually written, and then tuned.
    Each builds a loader, and returns a function that starts an epoch."""
    tally: Callable
    """For a batch: its number of elements, and a sum that does not depend on their order."""
    same_data: bool = True
    """Whether all loaders must arrive at the same totals."""
    loops: tuple[str, ...] = ()
    """The peers that are bare loops, which have no checkpoints and show the limit.
    The others are loaders, which a user would pick instead of ours."""


def folder_of(name, write):
    """Has `write(folder)` make the files, unless an earlier run has finished doing so."""
    folder, partial = DATA / name, DATA / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    return folder


def epochs_of(dataset, **options):
    from benchmarks.loaders.ours import without_early_start
    from mploader import Loader

    return without_early_start(Loader(dataset, WORKERS, **options))
