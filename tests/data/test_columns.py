"""Ops give the same elements and states on columns as on lists of rows, and keep to columns."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader
from mploader.data.columns.convert import concat
from mploader.data.columns.from_arrow import from_arrow
from mploader.data.columns.types import Record
from support import exact, plain, read, through_json
from support.tables import KINDS, random_table

STEPS = {
    "shuffle": lambda d: d.shuffle(37),
    "small shuffle": lambda d: d.shuffle(2),
    "repeat": lambda d: d.repeat(2),
    "shard": lambda d: d.shard(2, 1),
    "mix": lambda d: Dataset.sample_from_datasets([d, d.skip(9, allow_reshuffled=True)], [1, 2]),
    "interleave": lambda d: Dataset.range(3).interleave(lambda _: d, 2, 5),
    "cache": lambda d: d.cache(),
    "rebatch": lambda d: d.batch(7, collate=list).flat_map(list),
}


def elements_or_errors(loader):
    elements, iterator = [], iter(loader)
    while True:
        try:
            elements.append(exact(next(iterator)))
        except StopIteration:
            return elements
        except ValueError as error:
            elements.append(str(error).partition(" (")[0])


@pytest.mark.seeds(40)
def test_columns_give_what_rows_do(seed, tmp_path, erratic_sizes):
    rng, paths = random.Random(seed), [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    names = rng.sample(list(KINDS), 3)
    for path in paths:
        table = random_table(rng, rng.randint(1, 120), names, rng.choice([0, 0, 0.02, 0.5]))
        pq.write_table(table, path, row_group_size=rng.choice([3, 25, 200]))
    source = Dataset.from_parquet(paths)
    stored = [row for path in paths for row in pq.read_table(path).to_pylist()]
    assert [
        {k: v if v == v else None for k, v in row.items()} for row in plain(list(source))
    ] == stored
    source = source.shuffle_blocks(3) if seed % 2 else source
    steps = [STEPS[name] for name in rng.sample(list(STEPS), 2)]
    steps.append(
        rng.choice(
            [
                lambda d: d,
                lambda d: d.batch(5),
                lambda d: d.padded_batch(4),
                lambda d: d.ragged_batch(3),
            ]
        )
    )
    # The second has rows as objects, and the same schema.
    on_columns, on_rows = source, source.filter(lambda row: True)
    for step in steps:
        on_columns, on_rows = step(on_columns), step(on_rows)
    expected = elements_or_errors(Loader(on_rows, 0))
    with Loader(on_columns, 0) as inline, Loader(on_columns, 2, start_method="fork") as pooled:
        assert elements_or_errors(inline) == elements_or_errors(pooled) == expected
        stop = next((n for n, each in enumerate(expected) if type(each) is str), len(expected)) // 2
        pooled.set_epoch(0)
        assert len(list(islice(pooled, stop))) == stop
        inline.load_state_dict(through_json(pooled.state_dict()))
        assert elements_or_errors(inline) == expected[stop:]


def test_a_buffer_takes_columns_of_changing_kinds(erratic_sizes):
    parts = [
        Dataset.from_tensor_slices({"x": np.arange(30)}),
        Dataset.from_tensor_slices({"x": np.ones((30, 2))}),
        Dataset.from_source([{"x": None}, {"x": 1.5}] * 15),
        Dataset.range(30),
    ]
    whole = parts[0].concatenate(parts[1]).concatenate(parts[2]).concatenate(parts[3])
    rows = list(whole)
    expected = exact([rows[index] for index in Dataset.range(120).shuffle(20)])
    assert exact(list(whole.shuffle(20))) == exact(read(whole.shuffle(20), 2)) == expected


PIPELINES = {
    "buffer": lambda d, _: d.shuffle(500).ragged_batch(100),
    "blocks": lambda d, _: d.shuffle_blocks().padded_batch(100),
    "mix": lambda d, _: Dataset.sample_from_datasets([d, d.shuffle(50)]).ragged_batch(100),
    "interleave": lambda _, path: (
        Dataset.range(2).interleave(lambda _: Dataset.from_parquet(path)).padded_batch(100)
    ),
    "batched": lambda d, _: (
        d.filter(lambda r: r["id"] % 3 > 0, batched=True).map(dict, batched=True).ragged_batch(100)
    ),
    "pack": lambda d, _: d.map(lambda r: {"ids": r["list"]}, batched=True).pack(9).batch(100),
    "lanes": lambda d, _: d.shuffle_blocks().shuffle(90).ragged_batch(100).lanes(2),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_no_row_object_is_made_without_a_function_of_rows(name, workers, tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "a.parquet"
    table = random_table(rng, 3000, ["float", "list"], nulls=0)
    table = table.append_column("text", random_table(rng, 3000, ["text"])["text"])
    if name not in ("batched", "pack", "buffer", "mix", "lanes"):
        table = table.append_column("nulls", random_table(rng, 3000, ["time"])["time"])
    pq.write_table(table, path, row_group_size=700)
    rows = Record.rows

    def only_of_batches(record):
        elements = rows(record)
        first = elements[0] if elements and type(elements[0]) is dict else {}
        assert (
            not isinstance(first.get("id"), np.generic)
            and getattr(first.get("ids"), "ndim", 2) == 2
        )
        return elements

    monkeypatch.setattr(Record, "rows", only_of_batches)  # Forked workers inherit this.
    source = Dataset.from_parquet(path)
    assert len(read(PIPELINES[name](source, path), workers, start_method="fork")) > 4
    with pytest.raises(AssertionError):
        list(source.map(len))


def test_a_copy_of_arrays_among_nulls_is_its_own():
    column = from_arrow(pa.array([[1, 2], None, [3]]))
    copy = column.copy()
    column.rows()[0][:] = 0
    assert plain(copy.rows()) == [[1, 2], None, [3]]


@pytest.mark.parametrize(("count", "longest"), [(40, 4), (3000, 4), (40, 900)])
def test_lists_are_taken_and_joined_as_their_rows_are(count, longest):
    rng = random.Random(count)
    rows = [[rng.randrange(99)] * rng.choice([0, 0, 1, longest]) for _ in range(count)]
    rows[0] = rows[-1] = []
    column = from_arrow(pa.array(rows, pa.list_(pa.int64())))
    picks = [0, *rng.choices(range(count), k=count), count - 1]
    joined = concat([column.slice(3, 9), column.take(np.array(picks)), column.slice(9, 9)])
    assert plain(joined.rows()) == rows[3:9] + [rows[pick] for pick in picks]
