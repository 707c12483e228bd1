"""mploader, with default settings apart from the worker count."""

from benchmarks import workloads as w
from mploader import Dataset, Loader
from mploader.runtime.session import Session


def dataset(work):
    if work.shape == "text":
        files = Dataset.from_tensor_slices(w.source_files(work))
        return files.flat_map(w.lines).filter(w.not_blank).map(w.words).padded_batch(work.batch)
    if work.shape == "table":
        return Dataset.from_tensor_slices(w.table(work)).shuffle().batch(work.batch)
    if work.shape == "shuffled":
        shards = Dataset.range(work.count // w.SHARD).interleave(w.read_shard)
        return shards.shuffle(w.BUFFER).map(work.fn).batch(work.batch)
    elements = Dataset.range(work.count).map(work.fn)
    if work.shape == "regroup":
        return elements.filter(w.is_kept).batch(work.batch).map(w.scale)
    return elements.batch(work.batch) if work.batch else elements


def build(work, variant, **options):
    options |= {"output": "torch", "device": "cuda"} if work.on_gpu else {}
    return without_early_start(Loader(dataset(work), work.workers, **options))


def without_early_start(loader):
    def start_epoch():
        # As `mploader run` does: no early start on the next epoch, which would not be timed.
        Session.of(loader).engine.last_epoch = loader.epoch
        return loader

    return start_epoch
