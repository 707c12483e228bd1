"""Stacking takes any mapping and lists of uneven lists, and rounds no integer."""

from collections import UserDict
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.sparse import coo_array

from mploader import Dataset, ElementError, Ragged
from mploader.ops import batch
from support import exact, plain, read

ODD = 2**60 + 1
TURNS = [[[1, 2], [3, 4]], [[5], [], [6, 7]], [], [[]]]


@pytest.mark.parametrize("mapping", [UserDict, MappingProxyType])
@pytest.mark.parametrize(
    "op",
    [
        lambda d: d.batch(2),
        lambda d: d.unbatch(),
        lambda d: d.rebatch([1, 3]),
        lambda d: d.bucket_by_sequence_length(lambda _: 2, [9], [2, 2], no_padding=True),
        lambda d: d.window(2).flat_map(lambda window: window["inner"]["y"]),
        lambda d: Dataset.from_tensor_slices(d[1]),
    ],
)
def test_any_mapping_is_a_dict(op, mapping):
    def rows(kind):
        return Dataset.range(4).map(lambda n: kind({"x": [n, 1], "inner": kind({"y": [2, n]})}))

    assert exact(list(op(rows(mapping)))) == exact(list(op(rows(dict))))


def test_a_mapping_that_is_not_stacked_keeps_its_type():
    rows = Dataset.range(3).map(lambda n: UserDict(x=n))
    assert {type(row) for row in read(rows, 1, start_method="fork")} == {UserDict}


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.int64(-ODD), np.uint64(3), np.int64),
        (np.int64(ODD), np.uint64(2**63 + 5), np.uint64),
        (np.int64(-1), np.uint64(2**63 + 5), object),
        (1, 2**63 + 5, np.uint64),
        (2**70 + 1, 0.5, object),
        (ODD, 0.5, object),
        (2**53 + 1, np.float32(0.5), object),
        (3, 0.5, float),
    ],
)
def test_no_integer_is_rounded(first, second, dtype):
    values = [np.asarray(value).item() for value in (first, second)]
    arrays = Dataset.from_source([np.array([first]), np.array([second])])
    lists = Dataset.from_source([[first], [second]])
    for batches in [
        Dataset.from_source([first, second]).batch(2),
        Dataset.from_source([[first, second]]).batch(1),
        Dataset.from_source([[np.array([first]), np.array([second])]]).batch(1),
        arrays.batch(2),
        lists.padded_batch(2),
        lists.ragged_batch(2).map(lambda batch: batch.values),
    ]:
        (batch,) = batches
        assert [np.asarray(value).item() for value in batch.flat] == values
        assert batch.dtype == dtype
    if dtype is not object:
        assert next(iter(arrays.pack(2)))["tokens"].tolist() == values


def test_tensors_sparse_arrays_and_packed_rows_are_exact_or_refused():
    pair = lambda form, n: Dataset.from_source([form([n]), form([0.5])])
    assert next(iter(pair(torch.tensor, 3).batch(2))).dtype == torch.float32
    assert next(iter(pair(torch.tensor, 2**24 + 1).batch(2))).tolist() == [[2**24 + 1], [0.5]]
    for refused in [
        pair(torch.tensor, ODD).batch(2),
        pair(torch.tensor, ODD).ragged_batch(2),
        pair(lambda x: coo_array(np.array([x])), ODD).batch(2),
        pair(np.array, ODD).pack(2),
    ]:
        with pytest.raises(ElementError, match="without rounding"):
            list(refused)


def test_padding_keeps_the_masks_of_masked_arrays():
    rows = [np.ma.array([1, 2], mask=[True, False]), np.ma.array([3])]
    assert next(iter(Dataset.from_source(rows).padded_batch(2))).tolist() == [[None, 2], [3, 0]]


@pytest.fixture(params=["lists", "arrays", "parquet"])
def turns(request, tmp_path):
    if request.param == "parquet":
        pq.write_table(pa.table({"x": TURNS}), tmp_path / "a.parquet")
        return Dataset.from_parquet(tmp_path / "a.parquet")
    form = list if request.param == "lists" else np.array
    return Dataset.from_source([{"x": list(map(form, row))} for row in TURNS])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_ragged_batches_of_uneven_lists_come_apart_again(turns, size):
    expected = [{"x": row} for row in TURNS]
    assert plain(list(turns.ragged_batch(size).unbatch())) == expected
    assert plain(list(turns.ragged_batch(size).rebatch(2).unbatch())) == expected
    assert plain(list(turns.map(dict, batched=True))) == expected


def test_uneven_lists_are_a_ragged_of_a_ragged_also_as_tensors(turns):
    (batch,) = read(turns.ragged_batch(4), 0, output="torch")
    (values, inner), outer = batch["x"]
    assert values.tolist() == [1, 2, 3, 4, 5, 6, 7] and values.dtype == torch.int64
    assert (inner.tolist(), outer.tolist()) == ([0, 2, 4, 5, 5, 7, 7], [0, 2, 5, 5, 6])


def test_inner_lists_of_one_length_are_an_axis_of_the_values(turns):
    (batch,) = turns.take(1).ragged_batch(1)
    assert exact(batch["x"]) == exact(Ragged(np.array(TURNS[0]), np.array([0, 2])))


def test_uneven_lists_are_padded_on_every_axis(turns):
    (batch,) = turns.padded_batch(4, padding_values=-1)
    blank = [-1, -1]
    assert batch["x"].dtype == np.int64
    assert batch["x"].tolist() == [
        [[1, 2], [3, 4], blank],
        [[5, -1], blank, [6, 7]],
        *[[blank] * 3] * 2,
    ]
    assert next(iter(turns.padded_batch(4, {"x": [None, 5]})))["x"].shape == (4, 3, 5)
    with pytest.raises(ElementError, match="never truncates"):
        list(turns.padded_batch(4, {"x": [2, None]}))


def test_uneven_lists_may_be_deep_or_hold_text_but_must_be_equally_deep():
    deep = [[[[1], [2, 3]], [[4]]], [[]]]
    assert plain(list(Dataset.from_source(deep).ragged_batch(2).unbatch())) == deep
    (batch,) = Dataset.from_source(deep).padded_batch(2)
    assert batch.tolist() == [[[[1, 0], [2, 3]], [[4, 0], [0, 0]]], [[[0, 0]] * 2] * 2]
    (batch,) = Dataset.from_source([[["a"], ["b", "c"]]]).padded_batch(1)
    assert batch.tolist() == [[["a", ""], ["b", "c"]]]
    mixed = Dataset.from_source([[[1], [2, 3]], [4]])
    for batches in (mixed.padded_batch(2), mixed.ragged_batch(2)):
        with pytest.raises(ElementError, match=r"cannot batch.*source element 1"):
            list(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bug_in_stacking_many_batches_at_once_is_raised(workers, monkeypatch):
    monkeypatch.setattr(batch, "stack_all", lambda *_: {}["a bug"])  # Forked workers inherit this.
    with pytest.raises(KeyError, match="a bug"):
        read(Dataset.range(8).batch(2).ignore_errors(), workers, start_method="fork")
