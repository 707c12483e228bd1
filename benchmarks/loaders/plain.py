"""A plain loop in the consumer's process, and the pieces that peers are given by hand."""

import random
from itertools import chain, count, islice

import numpy as np

from benchmarks import workloads as w

FILES_IN_A_TASK = 32


def stack(rows):
    if isinstance(rows[0], dict):
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def batches(elements, size, combine=list):
    elements = iter(elements)
    while rows := list(islice(elements, size)):
        yield combine(rows)


def make_batch(work, indices):
    return stack(list(map(work.fn, indices))) if work.batch else work.fn(indices[0])


def text_rows(path):
    return [w.words(line) for line in w.lines(path) if w.not_blank(line)]


def file_groups(work):
    """Each is one task, for loaders that cannot regroup rows cheaply. Its last batch is short."""
    paths = w.source_files(work)
    return [
        paths[start : start + FILES_IN_A_TASK] for start in range(0, len(paths), FILES_IN_A_TASK)
    ]


def text_batches(work, paths):
    return list(batches((row for path in paths for row in text_rows(path)), work.batch, w.pad))


def buffered(elements, size):
    held = list(islice(elements, size))
    for element in elements:
        place = random.randrange(size)
        yield held[place]
        held[place] = element
    yield from random.sample(held, len(held))


def table_batches(work):
    order = np.random.default_rng().permutation(work.count)
    return [order[start : start + work.batch] for start in range(0, work.count, work.batch)]


def tasks(work):
    """What each call of `run_task` gets, over one epoch."""
    if work.shape == "text":
        return file_groups(work)
    if work.shape == "table":
        return table_batches(work)
    size = work.batch or 1
    return [range(start, min(start + size, work.count)) for start in range(0, work.count, size)]


def run_task(work, task):
    return {"text": text_batches, "table": take, "map": make_batch}[work.shape](work, task)


def take(work, rows):
    features, labels = w.table(work)
    return features.take(rows, axis=0), labels.take(rows)


def share(work, index=0, shares=1):
    """The batches of one of several workers, each with its own part of the input."""
    if work.shape == "text":
        rows = (row for path in w.source_files(work)[index::shares] for row in text_rows(path))
        return batches(rows, work.batch, w.pad)
    if work.shape == "regroup":
        rows = filter(w.is_kept, map(work.fn, range(index, work.count, shares)))
        return map(w.scale, batches(rows, work.batch, stack))
    if work.shape == "shuffled":
        shards = map(w.read_shard, range(index, work.count // w.SHARD, shares))
        rows = (row for turn in zip(*shards, strict=True) for row in turn)
        return batches(map(work.fn, buffered(rows, w.BUFFER // shares)), work.batch, stack)
    if work.shape == "table":
        return (take(work, rows) for rows in table_batches(work))
    elements = map(work.fn, range(work.count))
    return batches(elements, work.batch, stack) if work.batch else elements


def in_epochs(endless, work):
    """For loaders that keep their workers only within one endless iteration."""
    if work.shape == "text":
        return lambda: chain.from_iterable(islice(endless, len(file_groups(work))))
    return lambda: islice(endless, -(-work.count // (work.batch or 1)))


def forever(make):
    return (item for _ in count() for item in make())


def build(work, variant):
    return lambda: share(work)
