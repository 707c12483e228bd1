"""LitData's `Pipeline`. It has no reader of JSONL, so the documents are converted beforehand."""

from collections import deque
from itertools import count

import litdata
import numpy as np
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LANES, LENGTH, is_clean, rows_of
from benchmarks.rivals import PAD, Stream, prepared
from benchmarks.rivals.stateful import SNAPSHOT_EVERY, as_tensors

AT_ONCE = 16
"""Batches packed as one long row. LitData copies a lane's state for everything that it yields."""

COLUMNS = np.arange(LENGTH, dtype=np.int32)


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


def as_rows(packed):
    """Cuts a long row into the rows that `pack(LENGTH)` gives: positions start again in each."""
    used = -(-packed["cu_seqlens"][-1] // LENGTH)
    ids, positions = (
        packed[key].reshape(-1, LENGTH)[:used].astype(np.int32)
        for key in ("input_ids", "position_ids")
    )
    return {"input_ids": ids, "position_ids": np.minimum(positions, COLUMNS, out=positions)}


def pipeline_of(files, tokenize, shuffled, **runtime):
    folder = str(prepared("with_litdata", files))
    return (
        litdata.Pipeline.from_path(folder, shuffle=shuffled, num_lanes=LANES, **runtime)
        .filter(is_clean)
        # Its own `tokenize` makes a list of each document's tokens first.
        .map(lambda rows: list(map(tokenize, rows)), batch_input=True)
        .pack(LENGTH * BATCH * AT_ONCE, pad_token_id=PAD, flush_every_k_chunks=0)
        .map(as_rows)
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


def in_batches(groups):
    """Cuts groups of rows into batches. A state holds those of a group that have yet to come."""
    held = deque()

    def start_epoch():
        coming = iter(groups.start_epoch())
        while True:
            while held:
                yield as_tensors(held.popleft())
            if (group := next(coming, None)) is None:
                return
            held.extend(
                {key: rows[start : start + BATCH] for key, rows in group.items()}
                for start in range(0, len(group["input_ids"]), BATCH)
            )

    def restore(state):
        groups.restore(state["groups"])
        held.extend(state["held"])

    return Stream(start_epoch, lambda: {"groups": groups.state(), "held": list(held)}, restore)


def in_processes(pipeline, workers):
    loader = StatefulDataLoader(
        InEachWorker(pipeline),
        batch_size=None,
        num_workers=workers,
        collate_fn=dict,  # Arrays go through a pipe in less time than tensors take to be shared.
        prefetch_factor=4,
        persistent_workers=True,
        snapshot_every_n_steps=SNAPSHOT_EVERY // AT_ONCE,
    )
    return Stream(loader.__iter__, loader.state_dict, loader.load_state_dict)


def in_this_process(pipeline):
    epochs = count()

    def start_epoch():
        if epoch := next(epochs):
            pipeline.set_epoch(epoch)
        return pipeline

    return Stream(start_epoch, pipeline.state_dict, pipeline.load_state_dict)


def build(files, tokenize, shuffled, workers=WORKERS, runner=None):
    """`runner` names one of LitData's own. Without it, each of torch's workers runs a pipeline."""
    if runner:
        pipeline = pipeline_of(files, tokenize, shuffled, runner=runner, num_workers=workers)
        return in_batches(in_this_process(pipeline))
    # The first lanes get the spare chunks, so lanes are dealt to the workers in turn.
    pipeline = pipeline_of(files, tokenize, shuffled, lane_policy="interleaved")
    return in_batches(in_processes(pipeline, workers))
