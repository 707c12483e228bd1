"""`batched=True`, and `ragged_batch`."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mploader import Dataset, Error, Loader, Ragged
from support import exact, plain, read
from support.tables import random_table


@pytest.fixture
def table(tmp_path):
    def write(data, **options):
        pq.write_table(pa.table(data), tmp_path / "a.parquet", row_group_size=40)
        return Dataset.from_parquet(tmp_path / "a.parquet", **options)

    return write


def test_keys_order_and_states_are_those_of_the_ops_without_it(table, erratic_sizes):
    source = table(random_table(random.Random(0), 200, ["float", "text", "list"], nulls=0))
    by_row = source.filter(lambda r: r["id"] % 3).map(lambda r: r | {"n": np.int64(len(r["list"]))})
    batched = source.filter(lambda r: r["id"] % 3, batched=True)
    batched = batched.map(lambda r: r | {"n": np.diff(r["list"].offsets)}, batched=True)
    by_row, batched = (d.random_map(lambda r, rng: (r, rng.random())) for d in (by_row, batched))
    expected = exact(list(by_row))[1]
    with Loader(by_row, 0) as saver, Loader(batched, 2, start_method="fork") as loader:
        assert exact(list(loader))[1] == expected
        assert len(list(islice(saver, 50))) == 50
        loader.load_state_dict(saver.state_dict())
        assert exact(list(loader))[1] == expected[50:]


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_are_those_of_single_rows_wherever_runs_are_cut(workers, erratic_sizes):
    def fussy(x):
        x += 1000  # A second try must not see this.
        if (x % 17 == 0).any():
            raise KeyError("no")
        return x

    mapped = Dataset.range(300).map(fussy, batched=True)
    got = read(mapped.ignore_errors(), workers, start_method="fork")
    assert got == [x for x in range(1000, 1300) if x % 17]
    kept = Dataset.range(300).filter(lambda x: fussy(x) % 2, batched=True).ignore_errors()
    assert read(kept, workers, start_method="fork") == [
        x for x in range(1, 300, 2) if (x + 1000) % 17
    ]
    with pytest.raises(KeyError) as caught:
        read(mapped, workers, start_method="fork")
    assert "map(fussy), at source element 3, on input 3" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "fn", [lambda x: x[x != 70], lambda x: x[:1], np.sum, lambda x: (x, x[1:])]
)
@pytest.mark.parametrize("op", [Dataset.map, Dataset.filter])
def test_a_wrong_number_of_rows_names_the_op_and_is_never_skipped(op, fn):
    with pytest.raises(Error, match=r"mine got \d+ row\(s\), and must return as many"):
        list(op(Dataset.range(99), fn, batched=True, name="mine").ignore_errors())


def test_a_function_that_fails_only_on_long_runs_is_an_error():
    with pytest.raises(ValueError, match="size 1") as caught:
        list(Dataset.range(99).map(lambda x: [x.item()], batched=True).ignore_errors())
    assert "each row by itself" in caught.value.__notes__[-1]


def test_a_null_fails_its_row_only_where_an_array_cannot_hold_it(table):
    data = {
        "x": [1, None, 3, 4],
        "ids": [[1], [], None, [2, None]],
        "text": [None, "a", "b", None],
    }
    with pytest.raises(Error, match=r"element\['x'\] has a null.*fill_nulls"):
        list(table(data).map(dict, batched=True))
    assert plain(list(table(data).map(dict, batched=True).ignore_errors())) == [
        {"x": 1, "ids": [1], "text": None}
    ]
    with pytest.raises(Error, match=r"has a null.*fill_nulls.*a\.parquet, row 2"):
        list(table(data, columns=["x"]).ragged_batch(1))
    filled = table(data, fill_nulls={"x": 0, "ids": -1, "text": ""}).map(dict, batched=True)
    (batch,) = filled.ragged_batch(4)
    assert plain(batch["ids"].rows()) == [[1], [], [], [2, -1]]
    assert plain([batch["x"], batch["text"]]) == [[1, 0, 3, 4], ["", "a", "b", ""]]
    with pytest.raises(TypeError) as caught:
        list(Dataset.from_source([{"x": 1}, {"x": None}]).map(lambda r: r["x"] * 2, batched=True))
    assert "fill_nulls" in caught.value.__notes__[0]


def test_a_row_reaches_the_function_in_one_form_whatever_its_neighbours(erratic_sizes):
    rng = random.Random(0)
    values = [
        1,
        2.5,
        True,
        1 << 63,
        "a",
        None,
        [],
        [1],
        [1, 2],
        [0.5],
        ["a"],
        [[1, 2]],
        {"y": 1},
        np.ones((1, 3)),
    ]
    rows = [{"x": rng.choice(values)} for _ in range(300)]

    def form(run):
        x = run["x"]["y"] if type(run["x"]) is dict else run["x"]
        array, count = (x.values, len(x.offsets) - 1) if type(x) is Ragged else (x, len(x))
        return [(type(x).__name__, str(array.dtype), array.shape[1:])] * count

    alone = [next(iter(Dataset.from_source([row]).map(form, batched=True))) for row in rows]
    assert read(Dataset.from_source(rows).map(form, batched=True), 2, start_method="fork") == alone


def test_a_field_is_stacked_only_if_its_schema_or_dense_says_so(table):
    pairs = [[1, 2], [3, 4]]
    source = table(
        {"fixed": pa.array(pairs, pa.list_(pa.int8(), 2)), "even": pairs, "tags": [["a"], []]}
    )
    forms = lambda batch: [type(field) for field in batch.values()]
    assert forms(*source.ragged_batch(2)) == [np.ndarray, Ragged, Ragged]
    assert forms(*source.ragged_batch(2, dense=["even"])) == [np.ndarray, np.ndarray, Ragged]
    assert forms(*source.map(dict).ragged_batch(2)) == [Ragged] * 3
    assert type(*Dataset.from_tensor_slices(pairs).ragged_batch(2)) is np.ndarray
    assert list(source.map(lambda r: r["even"].sum(axis=1), batched=True, dense="even")) == [3, 7]
    spec = source.ragged_batch(2).element_spec
    assert spec["fixed"].shape == (None, 2) and spec["even"].values.shape == (None,)
    with pytest.raises(ValueError, match="dense names 'evn'"):
        source.ragged_batch(2, dense=["evn"])
    with pytest.raises(ValueError, match="only with batched"):
        source.map(dict, dense=["even"])
    with pytest.raises(ValueError, match="cannot be batched"):
        source.map(dict, batched=True, seed_globals=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_ragged_feeds_embedding_bag_and_unbatches(kind, workers):
    rows = [[1, 2, 3], [4], [5, 6], [7], [8]]
    batches = Dataset.from_source([{"ids": kind(row), "y": len(row)} for row in rows]).ragged_batch(
        3
    )
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.arange(9.0)[:, None], mode="sum", include_last_offset=True
    )
    sums = [bag(*batch["ids"]) for batch in read(batches, workers, output="torch")]
    assert torch.cat(sums).ravel().tolist() == list(map(sum, rows))
    assert [row["ids"].tolist() for row in read(batches.unbatch(), workers)] == rows
    assert [row["ids"].tolist() for row in Dataset.from_tensor_slices(next(iter(batches)))] == rows[
        :3
    ]


def test_results_are_the_consumers_own_and_lists_keep_their_items():
    kept = np.zeros((50, 2))
    for row in Dataset.range(50).map(lambda x: kept[: len(x)], batched=True):
        row += 1
    assert not kept.any()
    assert list(Dataset.range(3).map(lambda x: [[int(n)] for n in x], batched=True)) == [
        [0],
        [1],
        [2],
    ]
    with pytest.raises(Error, match="offsets"):
        list(Dataset.range(1).map(lambda x: Ragged(x, np.array([0, 5])), batched=True))


def test_lists_of_text_and_results_of_pandas_have_one_form_at_any_worker_count(table):
    import pandas as pd

    source = table({"tags": [["x"], [], ["y", "z"]]})
    expected = exact([{"tags": Ragged(np.array(list("xyz"), object), np.array([0, 1, 1, 3]))}])
    assert (
        exact(read(source.ragged_batch(3), 0)) == exact(read(source.ragged_batch(3), 1)) == expected
    )
    framed = Dataset.range(3).map(lambda x: pd.DataFrame({"x": x}), batched=True)
    assert exact(list(framed)) == exact([{"x": x} for x in np.arange(3)])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_may_fill_one_large_array_again_for_each_run(workers):
    buffer = np.zeros((600, 10_000))

    def fill(numbers):
        buffer[: len(numbers)] = numbers[:, None]
        return {"x": buffer[: len(numbers)]}

    batches = read(Dataset.range(600).filter(bool).map(fill, batched=True).batch(200), workers)
    assert np.concatenate([batch["x"][:, -1] for batch in batches]).tolist() == list(range(1, 600))
