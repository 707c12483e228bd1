"""With workers, no function of the user's runs in the loader's own process."""

import os

import pytest

from mploader import Dataset
from support import read

OPS = {
    "map": lambda d, f: d.map(f),
    "map with threads": lambda d, f: d.map(f, threads=2),
    "batched map": lambda d, f: d.map(f, batched=True),
    "random_map": lambda d, f: d.random_map(lambda x, rng: f(x)),
    "filter": lambda d, f: d.filter(f),
    "take_while": lambda d, f: d.take_while(lambda x: f(x) >= 0),
    "flat_map": lambda d, f: d.flat_map(lambda x: [f(x)]),
    "interleave": lambda d, f: d.interleave(lambda x: Dataset.range(f(x) % 2).map(f), 2),
    "scan": lambda d, f: d.scan(0, lambda state, x: (state, f(x))),
    "unique": lambda d, f: d.unique(key=f),
    "collate": lambda d, f: d.batch(4, collate=f),
    "bucket": lambda d, f: d.bucket_by_sequence_length(f, [5], [2, 2], collate=f),
    "batch_by_size": lambda d, f: d.batch_by_size(lambda x: f(x) + 1, 40, collate=f),
    "group_by_window": lambda d, f: d.group_by_window(
        lambda x: f(x) % 2,
        lambda key, group: group.take(f(key) + 1),
        window_size_func=lambda key: f(key) + 2,
    ),
    "from_generator": lambda d, f: Dataset.zip(d, Dataset.from_generator(lambda: [f(1)])),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("buffered", [False, True])
def test_only_workers_call_it(op, buffered, calls):
    """A shuffle buffer is kept by the loader's process, so what follows must be sent out again."""
    numbers = Dataset.range(12).shuffle(3) if buffered else Dataset.range(12)
    assert read(OPS[op](numbers, calls), 1, start_method="fork")
    assert calls.pids and os.getpid() not in calls.pids
