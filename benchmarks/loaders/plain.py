"""A plain loop in the consumer's process."""

from itertools import islice

import numpy as np

from benchmarks import workloads as w


def stack(rows):
    if isinstance(rows[0], dict):
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def batches(elements, size, combine):
    elements = iter(elements)
    while rows := list(islice(elements, size)):
        yield combine(rows)


def text_batches(paths, size):
    rows = (w.words(line) for path in paths for line in w.lines(path) if w.not_blank(line))
    return batches(rows, size, w.pad)


def table_batches(size):
    features, labels = w.table()
    order = np.random.default_rng().permutation(len(labels))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield features.take(rows, axis=0), labels.take(rows)


def build(work, variant):
    if work.shape == "text":
        paths = w.source_files()
        return lambda: text_batches(paths, work.batch)
    if work.shape == "table":
        return lambda: table_batches(work.batch)
    if work.batch is None:
        return lambda: map(work.fn, range(work.count))
    return lambda: batches(map(work.fn, range(work.count)), work.batch, stack)
