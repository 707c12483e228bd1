"""LitData's `Pipeline`. It has no reader of JSONL, so the documents are converted beforehand."""

from itertools import count

import litdata
import numpy as np
from torch.utils import data

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LANES, LENGTH, is_clean, rows_of
from benchmarks.rivals import PAD, Stream, prepared
from benchmarks.rivals.stateful import as_tensors, stateful_loader


def rows_in(path):
    yield from rows_of([path])


def prepare(files, folder):
    """Only the format changes. Chunks are small enough that every lane has several."""
    litdata.optimize(
        rows_in,
        list(map(str, files)),
        str(folder),
        chunk_bytes="2MB",
        num_workers=WORKERS,
        start_method="fork",
        verbose=False,
    )


def collate(rows):
    return {
        key: np.array([row[key] for row in rows], np.int32) for key in ("input_ids", "position_ids")
    }


def pipeline_of(files, tokenize, shuffled, **runtime):
    folder = str(prepared("with_litdata", files))
    return (
        litdata.Pipeline.from_path(folder, shuffle=shuffled, num_lanes=LANES, **runtime)
        .filter(is_clean)
        .map(tokenize)  # Its own `tokenize` makes a list of each document's tokens first.
        .pack(LENGTH, pad_token_id=PAD)
        .batch(BATCH, collate_fn=collate)
    )


class InEachWorker(data.IterableDataset):
    """The pipeline's own workers are threads. Here each of torch's runs the lanes of a rank."""

    def __init__(self, pipeline):
        self.whole, self.own, self.epochs = pipeline, None, count()

    def pipeline(self):
        if self.own is None:
            worker = data.get_worker_info()
            self.own = self.whole.with_runtime(rank=worker.id, world_size=worker.num_workers)
        return self.own

    def __iter__(self):
        if epoch := next(self.epochs):
            self.pipeline().set_epoch(epoch)
        return iter(self.pipeline())

    def state_dict(self):
        return self.pipeline().state_dict()

    def load_state_dict(self, state):
        self.pipeline().load_state_dict(state)


def build(files, tokenize, shuffled, workers=WORKERS, in_processes=False, **runtime):
    if in_processes:
        return stateful_loader(InEachWorker(pipeline_of(files, tokenize, shuffled)), workers)
    runtime = {"runner": "thread", "num_workers": workers} | runtime
    pipeline, epochs = pipeline_of(files, tokenize, shuffled, **runtime), count()

    def start_epoch():
        if epoch := next(epochs):
            pipeline.set_epoch(epoch)
        return map(as_tensors, pipeline)

    return Stream(start_epoch, pipeline.state_dict, pipeline.load_state_dict)
