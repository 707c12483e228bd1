"""Hugging Face's `datasets`, streaming the JSONL files, under the loader that its docs resume with.

Its `shuffle` leaves its buffer out of a state, as its docs say, so a resume loses documents. With
`by_hand`, it shuffles only the files, and each call of `map` permutes its own documents. That mixes
less, but it is faster and resumes exactly.
"""

from functools import partial
from itertools import count

import datasets
import numpy as np
import pyarrow as pa
import torch

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LENGTH, is_clean
from benchmarks.rivals import PAD
from benchmarks.rivals.stateful import stacked_loader

AT_ONCE = 1000
"""Documents in a call of `map`. Their batches leave the worker in one message."""


def packed(tokenize, permuted, column, indices):
    """It has no op that packs. This joins documents and pads the last batch, with no positions."""
    rows = [{"text": text} for text in column.to_pylist()]
    if permuted:
        np.random.default_rng(indices[0]).shuffle(rows)
    documents = [tokenize(row) for row in rows if is_clean(row)]
    padding = np.full(-sum(map(len, documents)) % (BATCH * LENGTH), PAD, np.int32)
    ids = np.concatenate([*documents, padding])
    return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(ids, len(ids))})


def stack_of(table):
    return torch.from_dlpack(table["input_ids"][0].values).view(-1, BATCH, LENGTH)


def build(files, tokenize, shuffled, workers=WORKERS, by_hand=False):
    source = datasets.load_dataset(
        "json",
        data_files=list(map(str, files)),
        split="train",
        streaming=True,
        # With a schema and small chunks, it reads less before the first batch.
        features=datasets.Features(text=datasets.Value("string")),
        chunksize=1 << 20,
    )
    if shuffled and not by_hand:
        # With more shards at a time than a worker has, a resume raises IndexError in version 5.2.
        at_a_time = max(1, min(10, len(files) // workers))
        source = source.shuffle(seed=0, max_buffer_input_shards=at_a_time)
    # In Arrow's format, the library does no work in Python for each document.
    dataset = source.with_format("arrow").map(
        partial(packed, tokenize, shuffled and by_hand),
        input_columns="text",
        with_indices=True,
        batched=True,
        batch_size=AT_ONCE,
    )
    stream, epochs = stacked_loader(dataset, workers, stack_of), count(1)

    def start_epoch():
        if shuffled:
            dataset.set_epoch(next(epochs))  # Any epoch but 0 shuffles the files.
        return stream.start_epoch()

    return stream._replace(start_epoch=start_epoch)
