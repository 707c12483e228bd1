"""Zephon, which reads the JSONL files where they are.

A pipeline packs under one GIL with any runner, so the files are split between pipelines, which
can run in a process each. That gives up resuming on another number of ranks, which is not measured.
"""

import gc
import pickle
from collections import deque
from functools import partial
from itertools import count

import numpy as np
import torch
from torch.utils import data
from zephon import Dataset, Pipeline, StaticMixtureWorkSource
from zephon.build_index import build_index

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LENGTH, is_clean
from benchmarks.loaders import plain
from benchmarks.rivals import PAD, Stream, prepared
from benchmarks.rivals.stateful import stacked_loader

CHUNK = 1024
"""Documents. Larger chunks are no faster, and they delay the first batch and a resume."""

OPTIONS = {
    "runner": "inline",
    "default_stage_prefetch": 0,
    "prefetch_batches": 0,
    "flush_every_k_chunks": 1,  # A resume replays from the last flush.
}
COLUMNS = np.arange(LENGTH, dtype=np.int32)
FIELDS = "input_ids", "positions"
AT_ONCE = 64
"""Batches in a message from a worker."""


def prepare(files, folder):
    """Without an index, every start counts the lines of all files."""
    for worker in range(min(WORKERS, len(files))):
        (part := folder / f"part-{worker}").mkdir()
        for file in files[worker::WORKERS]:
            (part / file.name).symlink_to(file)
        build_index("jsonl", part, progress=False)


def tokens_if_clean(tokenize, row):
    return {"input_ids": tokenize(row)} if is_clean(row) else None


def pipeline_of(part, tokenize, shuffled, options, epoch):
    source = StaticMixtureWorkSource(
        [Dataset.from_path("corpus", str(part), fmt="jsonl")],
        {"corpus": 1.0},
        chunk_size=CHUNK,
        seed=epoch,
        shuffle_shards=shuffled,
        shuffle_within_shard=shuffled,
        exhausted_policy="redistribute",  # Each document once, with a short last chunk.
    )
    size = BATCH * LENGTH  # Packing costs by the row, so a batch is packed as one long row.
    return (
        Pipeline(source)
        # Each fetch reads its file from the first line, so fetches should be few and large.
        .fetch(parallelism=1, max_batch=CHUNK)
        .map_transform(partial(tokens_if_clean, tokenize), parallelism=1)
        # A limit that never binds. With none, "wrap" drops a row that is not full.
        .pack_flat(size, algorithm="wrap", max_sequences_per_bin=size, pad_token_id=PAD)
        .options(**OPTIONS | options)
    )


def rows_in(record):
    """The fields that packing rows of `LENGTH` gives, where positions start again in each row."""
    ids, positions = (record.payload[field].reshape(BATCH, LENGTH) for field in FIELDS)
    return ids, np.minimum(positions, COLUMNS)


def stack_of(records):
    return torch.from_numpy(np.array(list(map(rows_in, records))))


def named(tensors):
    return dict(zip(FIELDS, tensors, strict=True))


class Epochs(data.IterableDataset):
    """A pipeline makes one pass, so each epoch has its own."""

    def __init__(self, pipeline_for):
        self.pipeline_for, self.pipeline, self.epochs = pipeline_for, pipeline_for(0), count()

    def records(self):
        gc.freeze()  # As in mploader's workers: collections then pass over what torch made.
        if epoch := next(self.epochs):
            self.pipeline = self.pipeline_for(epoch)
        return iter(self.pipeline)

    def __iter__(self):
        return plain.batches(self.records(), AT_ONCE)

    def state_dict(self):
        """As bytes, since torchdata would copy and compare each entry."""
        return {"pipeline": pickle.dumps(self.pipeline.checkpoint())}

    def load_state_dict(self, state):
        self.pipeline.restore(pickle.loads(state["pipeline"]))


class InTurn:
    """One batch from each stream in turn. The state is of those that have not ended, in order."""

    def __init__(self, streams):
        self.streams, self.turns = streams, deque(range(len(streams)))

    def start_epoch(self):
        self.turns = self.turns or deque(range(len(self.streams)))
        epochs = {turn: self.streams[turn].start_epoch() for turn in self.turns}
        while self.turns:
            if (batch := next(epochs[self.turns[0]], None)) is None:
                self.turns.popleft()
            else:
                self.turns.rotate(-1)
                yield batch

    def state(self):
        return {turn: self.streams[turn].state() for turn in self.turns}

    def restore(self, states):
        self.turns = deque(states)
        for turn, state in states.items():
            self.streams[turn].restore(state)


def in_a_worker(epochs):
    """A loader for each worker, since the workers of one wait for each other at every snapshot."""
    stream = stacked_loader(epochs, 1, stack_of)

    def start_epoch():
        return (named(both.unbind()) for batch in stream.start_epoch() for both in batch.values())

    return stream._replace(start_epoch=start_epoch)


def in_this_process(epochs):
    def start_epoch():
        return (named(map(torch.from_numpy, rows_in(record))) for record in epochs.records())

    return Stream(start_epoch, epochs.state_dict, epochs.load_state_dict)


def build(files, tokenize, shuffled, in_processes=False, **options):
    parts = [
        Epochs(partial(pipeline_of, part, tokenize, shuffled, options))
        for part in sorted(prepared("with_zephon", files).iterdir())
    ]
    stream_of = in_a_worker if in_processes else in_this_process
    whole = InTurn(list(map(stream_of, parts)))
    return Stream(whole.start_epoch, whole.state, whole.restore)
