"""mploader, with default settings apart from the worker count."""

from benchmarks import workloads as w
from mploader import Dataset, Loader


def dataset(work):
    if work.shape == "text":
        files = Dataset.from_tensor_slices(w.source_files())
        return files.flat_map(w.lines).filter(w.not_blank).map(w.words).padded_batch(work.batch)
    if work.shape == "table":
        return Dataset.from_tensor_slices(w.table()).shuffle().batch(work.batch)
    elements = Dataset.range(work.count).map(work.fn)
    return elements.batch(work.batch) if work.batch else elements


def build(work, variant):
    return Loader(dataset(work), work.workers).__iter__
