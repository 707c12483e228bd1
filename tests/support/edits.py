"""Pipelines whose output says which records it is of, for resumes at which a function is edited.

Record r becomes an array of the tokens 4r to 4r + r % 3. Each op takes such arrays and gives others.
"""

import re
import warnings
from contextlib import contextmanager

import numpy as np

from mploader import Dataset


def tokens_of(record):
    return np.arange(4 * record, 4 * record + record % 3 + 1)


def _flat(batch):
    batch = np.concatenate(list(batch))
    return batch[batch >= 0]


def _packed(dataset, length, **options):
    return dataset.pack(length, padding_values=-1, **options).map(
        lambda row: _flat([row["tokens"]])
    )


def _lists(dataset, size):
    return dataset.batch(size, collate=list)


def _boxed(dataset):
    return dataset.map(lambda tokens: {"text": " ".join(map(str, tokens))})


def _unboxed(dataset):
    return dataset.map(lambda row: np.array(row["text"].split(), np.int64))


TOKEN_OPS = {
    "shuffle": lambda d, n: d.shuffle(3 * n),
    "batch": lambda d, n: _lists(d, n).map(_flat),
    "unbatch": lambda d, n: _unboxed(_boxed(d).batch(n).unbatch()),
    "rebatch": lambda d, n: _unboxed(_boxed(d).batch(n).rebatch([2, 3]).unbatch()),
    "next_fit": lambda d, n: _packed(d, n),
    "concatenate": lambda d, n: _packed(d, n + 3, mode="concatenate"),
    "best_fit": lambda d, n: _packed(d, n + 2, mode="best_fit", window=3 * n),
    "batch_by_size": lambda d, n: d.batch_by_size(
        lambda x: len(x) % 4, 9, window=3 * n, collate=_flat
    ),
    "balance": lambda d, n: d.batch_by_size(
        lambda x: len(x) % 4, 5, padded=False, balance=2, window=n, collate=_flat
    ),
    "bucket_by_sequence_length": lambda d, n: d.bucket_by_sequence_length(
        len, [2, 3], [n, 2, 3], collate=_flat
    ),
    "group_by_window": lambda d, n: d.group_by_window(
        lambda x: int(x[0]) // 4 % 3, lambda _, group: group, n
    ),
    "flat_map": lambda d, n: _lists(d, n).flat_map(list),
    "generator": lambda d, n: _unboxed(_lists(_boxed(d), n).flat_map(iter)),
    "interleave": lambda d, n: _lists(d, n).interleave(list, 3),
    "inner": lambda d, n: _lists(d, 2 * n).flat_map(lambda xs: Dataset.from_source(xs).shuffle(2)),
    "scan": lambda d, n: d.scan(0, lambda count, tokens: (count + 1, tokens)),
    "window": lambda d, n: d.window(n).map(_flat),
    "enumerate": lambda d, n: d.enumerate().map(lambda _, tokens: tokens),
    "cache": lambda d, n: d.cache(),
}


@contextmanager
def reports():
    """Gives a list that, afterwards, has the count of records from each warning of a resume."""
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield counts
    for warning in caught:
        found = re.search(r"([\d,]+) record\(s\) that were waiting", str(warning.message))
        counts += [int(found[1].replace(",", ""))] if found else []


def lost_records(tokens, records):
    """Those of `records` of which a token is missing. No token may have come twice."""
    assert len(set(tokens)) == len(tokens)
    return {record for record in records if not set(tokens_of(record).tolist()) <= set(tokens)}
