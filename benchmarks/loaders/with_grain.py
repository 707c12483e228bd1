"""Grain with `mp_prefetch`, and no threads within a worker."""

import sys
from functools import partial

import grain
from absl import flags

from benchmarks.loaders import plain


def build(work, variant):
    flags.FLAGS(sys.argv[:1])
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    depth = 2 if variant == "default" else work.look_ahead
    workers = grain.MultiprocessingOptions(work.workers, per_worker_buffer_size=depth)
    if work.shape == "map" and variant != "whole batches":
        rows = grain.MapDataset.range(work.count).map(work.fn)
        batches = rows.batch(work.batch) if work.batch else rows
    else:
        batches = grain.MapDataset.source(plain.tasks(work)).map(partial(plain.run_task, work))
    endless = batches.repeat().to_iter_dataset(reading).mp_prefetch(workers)
    return plain.in_epochs(iter(endless), work)
