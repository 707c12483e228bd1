"""What batches make of nulls, timestamps, dates and durations."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mploader import Dataset, Error
from mploader.data.columns import arrow, from_arrow
from support import exact, plain, read

BATCHES = {
    "batch": lambda rows, size: rows.batch(size),
    "padded_batch": lambda rows, size: rows.padded_batch(size),
    "ragged_batch": lambda rows, size: rows.ragged_batch(size),
    "rebatch": lambda rows, size: rows.batch(4, collate=list).rebatch([size, size]),
    "buckets": lambda rows, size: rows.bucket_by_sequence_length(lambda _: 1, [9], [size, size]),
    "batch_by_size": lambda rows, size: rows.batch_by_size(lambda _: 1, size),
}


@pytest.fixture
def table(tmp_path):
    def write(column, **options):
        pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")
        return Dataset.from_parquet(tmp_path / "a.parquet", **options)

    return write


@pytest.mark.parametrize("op", BATCHES)
def test_a_null_among_numbers_is_an_error_in_every_kind_of_batch(op, table):
    batches, message = BATCHES[op], r"element\['x'\] has a null.*fill_nulls"
    columns = [[1, None], [True, None], [[1], None], [[1], [None]], [["a"], None], [{"a": 1}, None]]
    for column in [*columns, [0.5, None], [np.ones(2), None], [torch.ones(2), None]]:
        with pytest.raises(Error, match=message):
            list(batches(Dataset.from_source([{"x": x} for x in column]), 2))
    # Only a schema can tell that a null is out of place when it is alone in its batch.
    for column in columns:
        with pytest.raises(Error, match=message):
            list(batches(table(column), 2 if op == "rebatch" else 1))
    (filled,) = batches(table([1, None], fill_nulls={"x": -1}), 2)
    assert exact(filled) == exact({"x": np.array([1, -1])})
    assert plain(list(batches(table(["a", None]), 2))) == [{"x": ["a", None]}]


MOMENT = datetime(1969, 3, 4, 5, 6, 7)
TIMES = [
    (pa.timestamp("s"), MOMENT, np.datetime64(MOMENT, "us")),
    (pa.timestamp("us"), datetime.max, np.datetime64(datetime.max, "us")),
    (pa.timestamp("ns"), 5, np.datetime64(5, "ns")),
    (
        pa.timestamp("ms", "+02:00"),
        MOMENT.replace(tzinfo=timezone.utc),
        np.datetime64(MOMENT, "us"),
    ),
    (pa.date32(), MOMENT.date(), np.datetime64("1969-03-04")),
    (pa.duration("ms"), timedelta(-2, 3), np.timedelta64(timedelta(-2, 3), "us")),
    (pa.duration("ns"), 5, np.timedelta64(5, "ns")),
]


def as_rows(dataset):
    """The same elements and schema, but held as objects."""
    return dataset.concatenate(dataset.take(0)).shuffle(1).filter(bool)


@pytest.mark.parametrize(("kind", "value", "expected"), TIMES, ids=[str(each[0]) for each in TIMES])
def test_times_are_pythons_in_rows_and_numpys_in_batches(kind, value, expected, table):
    column = pa.array([value, None, None, None], kind)
    rows, times = table(column), np.array([expected, "NaT", "NaT", "NaT"], expected.dtype)
    assert [row["x"] for row in rows] == column.to_pylist()
    for name, batches in BATCHES.items():
        for dataset in [rows, rows.map(dict), Dataset.from_source(list(rows))]:
            assert exact(list(batches(dataset, 4))) == exact([{"x": times}]), name
    halves = exact([{"x": times[:2]}, {"x": times[2:]}])
    assert exact(list(rows.batch(2))) == exact(list(as_rows(rows).batch(2))) == halves
    assert exact(list(rows.map(dict, batched=True).batch(2))) == halves
    assert rows.batch(2).element_spec["x"].dtype == expected.dtype
    # With no schema, columns give what rows do.
    unknown = Dataset.range(1).flat_map(lambda _: rows)
    assert exact(list(unknown.batch(2))) == exact(list(rows.map(dict).batch(2)))


def test_lists_of_times_are_arrays(table):
    days = [[date(2020, 1, 1), date(2020, 1, 2)], [], [date(2020, 1, 3)]]
    rows, values = table(days), np.arange("2020-01-01", "2020-01-04", dtype="M8[D]")
    assert [row["x"] for row in rows] == days
    for dataset in [rows, rows.map(dict)]:
        assert exact(next(iter(dataset.ragged_batch(3)))["x"].values) == exact(values)
        assert exact(next(iter(dataset.batch(1)))["x"]) == exact(values[None, :2])
    assert {batch["x"].values.dtype for batch in rows.ragged_batch(1)} == {values.dtype}


def test_times_reach_a_batch_with_no_object_for_each_row(table, monkeypatch, tmp_path):
    times = np.arange(50_000).astype("M8[us]")
    times[7] = "NaT"
    rows = table(pa.array(times))
    monkeypatch.setattr(arrow.TextColumn, "rows", None)  # Forked workers inherit this.
    for dataset in [rows.batch(25_000), rows.map(dict, batched=True).ragged_batch(25_000)]:
        batches = read(dataset, 1, start_method="fork", output="torch")
        assert exact(np.concatenate([batch["x"] for batch in batches])) == exact(times)


def test_nanoseconds_need_no_pandas(table, monkeypatch):
    monkeypatch.setattr(from_arrow, "_has_pandas", lambda: False)
    rows = table(pa.array([5, None], pa.timestamp("ns")))
    assert exact(list(rows)) == exact([{"x": np.datetime64(5, "ns")}, {"x": None}])
    assert exact(list(rows.batch(2))) == exact([{"x": np.array([5, "NaT"], "M8[ns]")}])
