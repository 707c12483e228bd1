"""Hugging Face's `datasets`, streaming the JSONL files, under the loader that its docs resume with."""

from functools import partial
from itertools import count

import datasets
import numpy as np

from benchmarks.jobs.job import WORKERS
from benchmarks.jobs.tokens import BATCH, LENGTH, is_clean
from benchmarks.rivals import PAD
from benchmarks.rivals.stateful import stateful_loader

AT_ONCE = 1000
"""Documents in a call of `map`."""


def batches_of(tokenize, texts):
    """It has no op that packs. This joins documents and pads the last batch, with no positions."""
    rows = ({"text": text} for text in texts)
    documents = [tokenize(row) for row in rows if is_clean(row)]
    padding = np.full(-sum(map(len, documents)) % (BATCH * LENGTH), PAD, np.int32)
    return {"input_ids": list(np.concatenate([*documents, padding]).reshape(-1, BATCH, LENGTH))}


def build(files, tokenize, shuffled, workers=WORKERS):
    paths = list(map(str, files))
    source = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)
    if shuffled:
        # With more shards at a time than a worker has, a resume raises IndexError in version 5.2.
        at_a_time = max(1, min(10, len(files) // workers))
        source = source.shuffle(seed=0, max_buffer_input_shards=at_a_time)
    dataset = source.map(
        partial(batches_of, tokenize),
        input_columns="text",
        remove_columns="text",
        batched=True,
        batch_size=AT_ONCE,
    )
    stream, epochs = stateful_loader(dataset, workers), count()

    def start_epoch():
        dataset.set_epoch(next(epochs))
        return stream.start_epoch()

    return stream._replace(start_epoch=start_epoch)
