"""Slices, takes and joins that are put off give what doing each at once would."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from mploader.data.columns import types
from mploader.data.columns.from_arrow import from_arrow
from mploader.data.columns.types import ARRAYS, SCALARS, Dense, RaggedColumn, Record, offsets_of
from mploader.data.elements.structure import Layout
from mploader.graph import Chunk
from mploader.graph.chunk import join
from mploader.graph.labels import Listed, Numbered
from support import plain

SALT = (1 << 63) + 12345


def source(rng, first):
    """A chunk whose values all follow from their origins, and those."""
    count, step = rng.choice([1, 70, 300, 900]), rng.choice([1, 1, 3])
    numbers = range(first, first + count * step, step)
    origins = np.array(numbers) + 7
    fields = [
        Dense.copy_of(origins * 2, SCALARS),
        Dense(np.stack([origins, -origins], axis=1), ARRAYS),
        RaggedColumn(Dense.copy_of(origins.repeat(origins % 3), ARRAYS), offsets_of(origins % 3)),
        from_arrow(pa.array(map(str, origins))),
    ]
    labels = rng.choice(
        [
            Numbered(numbers, SALT, 1 << 58, 7),
            Numbered(np.array(numbers), SALT, 1 << 58, 7),
            Listed(np.array([key_of(n) for n in origins.tolist()], np.uint64), origins),
        ]
    )
    return Chunk.of(Record(Layout(dict, tuple("abcd")), fields, count), labels), origins.tolist()


def key_of(origin):
    return SALT ^ ((1 << 58) + origin - 7)


def changed(rng, chunk, origins):
    count, step = len(origins), rng.randrange(5)
    if step == 0:
        start, stop = sorted(rng.sample(range(count + 1), 2))
        return chunk.slice(start, stop), origins[start:stop]
    if step == 1:
        rows = rng.choices(range(count), k=rng.choice([1, 2, count, count * 3 // 4 + 1]))
        return chunk.take(np.array(rows)), [origins[row] for row in rows]
    if step == 2:
        cut = rng.randrange(count)
        return join([chunk.slice(0, cut), chunk.slice(cut, count)]), origins
    if step == 3:
        other, more = changed(rng, *source(rng, rng.choice([origins[-1] - 6, 5000])))
        return join([chunk, other], to_take_from=rng.random() < 0.5), origins + more
    return pickle.loads(pickle.dumps(chunk)), origins


@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_selections_keeps_values_keys_and_origins_together(seed, monkeypatch):
    monkeypatch.setattr(types, "_DEFER_FROM_BYTES", 1 + seed % 3 * 1000)
    rng = random.Random(seed)
    chunk, origins = source(rng, 0)
    for _ in range(12):
        chunk, origins = changed(rng, chunk, origins)
    row = rng.randrange(len(origins))
    assert (chunk.labels.origin(row), chunk.labels.key(row)) == (origins[row], key_of(origins[row]))
    assert chunk.origins.tolist() == origins
    assert chunk.keys.tolist() == list(map(key_of, origins))
    rows = [{"a": 2 * n, "b": [n, -n], "c": [n] * (n % 3), "d": str(n)} for n in origins]
    assert plain(chunk.column.rows()) == rows


def test_a_filter_a_shuffle_and_a_batch_make_one_copy_and_send_no_labels():
    values, made = np.arange(200_000), []
    column = Record(Layout(dict, ("x",)), [Dense.copy_of(values, SCALARS)], len(values))
    chunk = Chunk.of(column, Numbered(range(len(values)), SALT, 0, 0))
    assert len(pickle.dumps(chunk.slice(5, 150_000).labels)) < 200
    kept, order = np.flatnonzero(values % 10), np.random.default_rng(0).permutation(180_000)
    batches = chunk.take(kept).take(order).slice(0, 100_000).column.fields[0].stack(1000)
    values += 1  # Nothing has been copied yet.

    def allocate(shape, dtype):
        made.append(np.empty(shape, dtype))
        return made[-1]

    batches.slice(10, 90).materialized(allocate)
    assert np.array_equal(made, [values[kept][order][10_000:90_000].reshape(80, 1000)])


def test_labels_that_are_picked_from_and_joined_for_ever_keep_no_past():
    chunk, _ = source(random.Random(0), 0)
    for number in range(2000):
        more = Chunk.of(types.Rows([0] * 200), Numbered(range(200), SALT, 0, number))
        chunk = join([chunk.holding(types.Rows([0] * len(chunk))), more]).take(np.arange(200))
    assert len(chunk.keys) == 200
