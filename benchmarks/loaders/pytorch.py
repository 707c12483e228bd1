"""torch.utils.data.DataLoader, with persistent workers."""

from dataclasses import replace

import torch
from torch.utils import data

from benchmarks import workloads as w
from benchmarks.loaders import plain

CHUNK = 1024


class Mapped(data.Dataset):
    def __init__(self, fn, count):
        self.fn, self.count = fn, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.fn(index)


class SplitByHand(data.IterableDataset):
    def __init__(self, work):
        self.work = work

    def __iter__(self):
        worker = data.get_worker_info()
        return plain.share(self.work, worker.id, worker.num_workers)


def unchanged(batch):
    return batch


def in_chunks(work):
    """Single elements travel in batches, which the consumer takes apart."""
    start_epoch = build(replace(work, batch=CHUNK), "arrays")
    return lambda: (
        {"x": x, "y": y}
        for chunk in start_epoch()
        for x, y in zip(chunk["x"], chunk["y"].tolist(), strict=True)
    )


def build(work, variant, kind=data.DataLoader):
    if variant == "in chunks":
        return in_chunks(work)
    options = {"num_workers": work.workers, "persistent_workers": True, "pin_memory": work.on_gpu}
    if variant == "look-ahead":
        options["prefetch_factor"] = work.look_ahead
    if variant.endswith("arrays"):
        # A small array goes through a pipe in less time than a tensor takes through shared memory.
        options["collate_fn"] = plain.stack if work.shape == "map" and work.batch else unchanged
    if variant.startswith("batch sampler"):
        rows = Mapped(lambda indices: plain.take(work, indices), work.count)
        loader = kind(rows, batch_size=None, sampler=plain.table_batches(work), **options)
    elif work.shape == "table":
        rows = data.TensorDataset(*map(torch.from_numpy, w.table(work)))
        loader = kind(rows, batch_size=work.batch, shuffle=True, **options)
    elif work.shape == "map":
        loader = kind(Mapped(work.fn, work.count), batch_size=work.batch, **options)
    else:
        loader = kind(SplitByHand(work), batch_size=None, **options)
    if work.on_gpu:
        return lambda: (batch.cuda(non_blocking=True) for batch in loader)
    return lambda: loader
