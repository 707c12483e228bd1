"""Grain with `mp_prefetch`, and no threads within a worker."""

import sys

import grain
from absl import flags

from benchmarks import workloads as w
from benchmarks.loaders import plain


class Table:
    def __init__(self, work):
        self.features, self.labels = w.table(work)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


def build(work, variant):
    flags.FLAGS(sys.argv[:1])
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    depth = work.look_ahead if variant == "look-ahead" else 2
    workers = grain.MultiprocessingOptions(work.workers, per_worker_buffer_size=depth)
    if work.shape == "text":
        # Workers' shares of the lines are uneven, so an endless stream has no whole epochs.
        files = (
            grain.MapDataset.source(w.source_files(work)).map(w.lines).map(grain.MapDataset.source)
        )
        rows = grain.experimental.InterleaveIterDataset(
            files.map(lambda lines: lines.to_iter_dataset(reading)), cycle_length=1
        )
        batches = rows.filter(w.not_blank).map(w.words).batch(work.batch, batch_fn=w.pad)
        return batches.mp_prefetch(workers).__iter__
    if work.shape == "table":
        rows = grain.MapDataset.source(Table(work)).shuffle(seed=0)
    else:
        rows = grain.MapDataset.range(work.count).map(work.fn)
    batches = (rows.batch(work.batch) if work.batch else rows).repeat()
    return plain.in_epochs(iter(batches.to_iter_dataset(reading).mp_prefetch(workers)), work)
