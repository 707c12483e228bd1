"""Parquet as Spark, pandas and Hive write it."""

import random
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow.feather import write_feather

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.sources.formats.parquet.row_group import RowGroupReader
from support import exact, plain, read, through_json
from support.tables import random_table


@pytest.fixture
def folder(tmp_path):
    table = random_table(random.Random(0), 600, ["int", "text", "list"])
    table = table.append_column("day", pa.array([n % 3 for n in range(600)]))
    table = table.append_column(
        "land", pa.array([["a/b", "é", None, "7"][n % 4] for n in range(600)])
    )
    pq.write_to_dataset(
        table, tmp_path / "run=1", ["day", "land"], row_group_size=10, use_threads=False
    )
    for name in ["_SUCCESS", ".part.crc", "README.md", "_temporary/0/part.parquet"]:
        (tmp_path / "run=1" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run=1" / name).write_text("no data")
    return tmp_path / "run=1", table


def by_id(rows):
    return sorted(plain(list(rows)), key=lambda row: row["id"])


def test_a_folder_is_its_data_files_with_their_partitions(folder, monkeypatch):
    path, table = folder
    monkeypatch.chdir(path.parent)
    for name in [path, f"{path}/", path.name, f"./{path.name}", f"file://{path}"]:
        assert by_id(Dataset.from_parquet(name)) == table.to_pylist()
    assert (
        by_id(read(Dataset.from_parquet(path, ["land", "id"]), 2))
        == table.select(["land", "id"]).to_pylist()
    )
    assert type(next(iter(Dataset.from_parquet(path)))["day"]) is np.int32
    rows = by_id(Dataset.from_parquet(f"{path}/day*/*/*.parquet", partitioning="hive"))
    assert rows == [row | {"run": 1} for row in table.to_pylist()]
    with pytest.raises(SourceError, match="pass their folder"):
        list(Dataset.from_parquet(f"{path}/_*"))


def test_globs_and_lists_have_the_partitions_that_their_files_are_in(tmp_path, monkeypatch):
    (work := tmp_path / "lr=0.1").mkdir()
    monkeypatch.chdir(work)
    table = pa.table({"x": [5, 6], "year": [2020, 2020], "day": [1, 2]})
    pq.write_to_dataset(table, "t", ["year", "day"], basename_template="{i}.parquet")
    pq.write_table(table.select(["x"]), "flat.parquet")
    files, both = sorted(work.glob("t/*/*/*")), table.to_pylist()

    def rows(paths, **options):
        return plain(list(Dataset.from_parquet(paths, **options)))

    for paths in ["t/*/*/*", f"{work}/t/**/*.parquet", f"file://{work}/t/*/*/*", files]:
        assert rows(paths) == both
    assert rows("t/*/day=1/*") == rows(files[:1]) == both[:1]
    assert rows([file.parent for file in files]) == [{"x": 5, "day": 1}, {"x": 6, "day": 2}]
    assert rows(files[0]) == [{"x": 5}] and rows("*.parquet") == [{"x": 5}, {"x": 6}]
    assert rows(files[0], partitioning="hive") == [both[0] | {"lr": "0.1"}]
    assert rows(files[0], partitioning={"lr": float}) == [{"x": 5, "lr": 0.1}]
    assert rows("t/*/*/*", filters=[("day", "=", 2)]) == both[1:]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0, -5, 2**31 - 1], np.int32),
        ([1, 5_000_000_000, -(2**63)], np.int64),
        ([1, 2**64 - 1], np.uint64),
        ([str(2**64), "1"], str),
        (["007", "7"], str),
        (["-0", "1"], str),
        (["+1", "0x10", "1e3"], str),
    ],
)
def test_a_partition_value_does_not_change(values, kind, tmp_path):
    for number, value in enumerate(values):
        (tmp_path / f"k={value}").mkdir()
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"k={value}" / "a.parquet")
    rows = sorted(Dataset.from_parquet(tmp_path), key=lambda row: row["id"])
    assert [(type(row["k"]), plain(row["k"])) for row in rows] == [(kind, v) for v in values]


def test_partitioning_gives_a_partition_column_its_type(tmp_path):
    pq.write_to_dataset(pa.table({"month": ["01", "12"], "x": [5, 6]}), tmp_path, ["month"])
    january = [("month", "=", 1)]
    with pytest.raises(SourceError, match=r"holds string; partitioning=\{'month': int\}"):
        Dataset.from_parquet(tmp_path, filters=january)
    rows = Dataset.from_parquet(tmp_path, filters=january, partitioning={"month": int})
    assert plain(list(rows)) == [{"x": 5, "month": 1}] and len(rows) == 1
    for types, message in [({"mnth": int}, "names 'mnth'"), ({"month": pa.date32()}, "cannot be")]:
        with pytest.raises(SourceError, match=message):
            Dataset.from_parquet(tmp_path, partitioning=types)


FILTERS = [
    [("day", "=", 1)],
    [("id", ">=", 450), ("land", "in", {"é", "7"})],
    [[("day", "<", 1), ("int", ">", 0)], [("text", "=", "é")]],
    pc.field("int").is_null() | (pc.field("id") + pc.field("day") < 30),
    [("id", "<", 0)],
]


@pytest.mark.parametrize("filters", FILTERS)
def test_filters_mean_what_they_do_in_pyarrow_and_resume(folder, filters):
    path, table = folder
    expected = table.filter(pq.filters_to_expression(filters)).select(["id", "list"]).to_pylist()
    rows = Dataset.from_parquet(path, ["id", "list"], filters=filters)
    assert by_id(rows) == expected and rows.cardinality() in (-2, len(expected))
    for dataset in [rows, rows.shuffle_blocks(3), rows.lanes(97)]:
        with Loader(dataset, 0) as inline, Loader(dataset, 2) as pooled:
            got = list(islice(pooled, len(expected) // 3))
            inline.load_state_dict(through_json(pooled.state_dict()))
            assert exact(got + list(inline)) == exact(list(dataset)) and by_id(dataset) == expected


def test_statistics_lose_no_row_with_a_nan_or_a_null(tmp_path):
    rng, nan = random.Random(0), float("nan")

    def runs(*special):
        """Row groups of one value each, but for a few special ones."""
        usual = [value for _ in range(40) for value in [rng.choice([1, 2, 3])] * 3]
        return [rng.choice(special) if rng.random() < 0.2 else value for value in usual]

    table = pa.table(
        {
            "id": range(120),
            "a": pa.array(runs(nan, None), pa.float32()),
            "s": pa.StructArray.from_arrays([pa.array(runs(nan), pa.float64())], ["b"]),
            "n": runs(None),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    a, b, n = pc.field("a"), pc.field("s", "b"), pc.field("n")
    tests = [a != 1, ~(a < 9), a.is_nan(), ~a.isin([1, 2]), a.isin([nan]), ~(b <= 2), ~n.isin([1])]
    tests += [a.is_null(nan_is_null=True), a.is_nan() & b.is_nan(), a.is_nan() & (b > 1), a != b]
    for filters in [*tests, (a != 1) & (n == 2), a > 2]:
        rows = Dataset.from_parquet(tmp_path / "a.parquet", ["id"], filters=filters)
        assert [row["id"] for row in rows] == table.filter(filters)["id"].to_pylist(), filters
    assert sum(group.is_ruled_out for group in rows._node.footers[0].groups) > 20


def test_filters_skip_files_and_row_groups_and_are_part_of_a_state(folder, monkeypatch):
    path, _ = folder
    for file in path.glob("day=2/*/*"):
        file.write_text("never opened")
    groups, batches = [], RowGroupReader.runs
    monkeypatch.setattr(RowGroupReader, "runs", lambda *given: groups.append(1) or batches(*given))
    rows = Dataset.from_parquet(path, filters=[("day", "=", 1), ("id", "<", 100)])
    assert sum(1 for _ in rows) == 33 and len(groups) == 4
    assert len(Dataset.from_parquet(path, filters=[("day", "=", 1)])) == 200
    other = Loader(Dataset.from_parquet(path, filters=[("day", "=", 1), ("id", "<", 99)]), 0)
    with pytest.raises(CheckpointError, match="filters"):
        other.load_state_dict(Loader(rows, 0).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": [("dya", "=", 1)]}, "filters do not fit.*dya"),
        ({"filters": [("text", ">", 1)]}, "filters do not fit"),
        ({"filters": [("day", "=", 9)]}, "rule out all 12 files"),
        ({"fill_nulls": {"nit": 0}}, "no column 'nit'"),
        ({"fill_nulls": {"int": 0.5}}, "0.5 for column 'int', which holds int32"),
        ({"fill_nulls": {"text": 0}}, "which holds string"),
    ],
)
def test_options_that_do_not_fit_are_refused_at_once(folder, options, message):
    with pytest.raises(SourceError, match=message):
        Dataset.from_parquet(folder[0], **options)


def test_nulls_are_filled(tmp_path):
    frame = pd.DataFrame(
        {"x": [1.0, 2.0, np.nan, 4.0] * 3, "none": None, "kind": pd.Categorical(["a", None] * 6)}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    filled = Dataset.from_parquet(
        tmp_path / "a.parquet", fill_nulls={"x": np.nan, "none": 0, "kind": "?"}
    )
    batch = read(filled.batch(4), 1)[0]
    assert batch["x"].dtype == np.float64 and np.isnan(batch["x"][2])
    assert plain([batch["none"], batch["kind"]]) == [[0] * 4, ["a", "?"] * 2]


def test_arrays_keep_their_shape_and_dtype(tmp_path):
    block = np.arange(72, dtype=np.float32).reshape(3, 2, 3, 4)
    turned = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=(2, 0, 1))
    storage = pa.FixedSizeListArray.from_arrays(block.ravel(), 24)
    data = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(block),
        "turned": pa.ExtensionArray.from_storage(turned, storage),
        "boxes": pa.array([[[1, 2]], [[3, 4], [5, 6]], []], pa.list_(pa.list_(pa.uint8()))),
        "uneven": [[[1], [2, 3]], None, [[4]]],
    }
    pq.write_table(pa.table(data), tmp_path / "a.parquet")
    first = next(iter(Dataset.from_parquet(tmp_path / "a.parquet")))
    assert first["boxes"] == [[1, 2]] and exact(first["tensor"]) == exact(block[0])
    rows = read(Dataset.from_parquet(tmp_path / "a.parquet", arrays=True), 1)
    assert exact(rows[1]["tensor"]) == exact(block[1])
    assert exact(rows[1]["turned"]) == exact(block[1].transpose(2, 0, 1))
    assert plain([row["uneven"] for row in rows]) == data["uneven"]
    (batch,) = Dataset.from_parquet(
        tmp_path / "a.parquet", ["tensor", "boxes"], arrays=True
    ).ragged_batch(3)
    assert exact(batch["tensor"]) == exact(block)
    assert exact(batch["boxes"].values) == exact(np.arange(1, 7, dtype=np.uint8).reshape(3, 2))


def test_damage_costs_the_same_rows_whatever_the_budget(tmp_path):
    path = tmp_path / "a.parquet"
    options = {
        "use_dictionary": False,
        "compression": None,
        "write_page_checksum": True,
        "data_page_size": 9000,
    }
    pq.write_table(pa.table({"id": np.arange(60_000)}), path, row_group_size=50_000, **options)
    content = bytearray(path.read_bytes())
    content[8 * 43_000] ^= 1
    path.write_bytes(content)
    ids = Dataset.from_parquet(path).ignore_errors().batch(60_000)
    ((small,), (large,)) = read(ids, 1, memory="100kB"), read(ids, 0)
    assert small["id"].tolist() == large["id"].tolist() == [*range(40_960), *range(50_000, 60_000)]


@pytest.mark.parametrize("damaged", [0, 2])
def test_a_damaged_file_in_a_partition_that_is_ruled_out_does_no_harm(damaged, tmp_path):
    pq.write_to_dataset(pa.table({"k": [0, 1, 2], "x": [5, 6, 7]}), tmp_path, ["k"])
    next(tmp_path.glob(f"k={damaged}/*")).write_bytes(b"junk")
    assert plain(list(Dataset.from_parquet(tmp_path, filters=[("k", "=", 1)]))) == [
        {"x": 6, "k": 1}
    ]


@pytest.mark.parametrize("filters", [[("lang", "in", "en")], [[("lang", "not in", "en")]]])
def test_a_text_is_no_list_of_values_to_filter_by(filters, tmp_path):
    pq.write_table(pa.table({"lang": ["en", "fr"]}), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"such as \['en'\]"):
        Dataset.from_parquet(path, filters=filters)


@pytest.mark.parametrize("source", [Dataset.from_parquet, Dataset.from_arrow])
def test_a_folder_of_several_splits_is_not_read_as_one(source, tmp_path):
    is_parquet = source == Dataset.from_parquet
    write, suffix = (pq.write_table, "parquet") if is_parquet else (write_feather, "arrow")
    for n, split in enumerate(["train", "validation"]):
        write(pa.table({"n": [n]}), tmp_path / f"{split}-00000-of-00001.{suffix}")
    with pytest.raises(SourceError, match="splits train, validation") as refusal:
        source(tmp_path)
    one, every = str(refusal.value).split("'")[1::2]
    assert [[row["n"] for row in source(glob)] for glob in (one, every)] == [[0], [0, 1]]


def test_a_state_with_a_string_after_in_resumes_with_its_letters(tmp_path, monkeypatch):
    pq.write_table(pa.table({"c": list("abcabcab")}), path := tmp_path / "0.parquet")

    def loader(value):
        return Loader(Dataset.from_parquet(path, filters=[("c", "in", value)]), 0)

    with monkeypatch.context() as released:
        released.setattr("mploader.sources.formats.parquet.source.check_filters", lambda _: None)
        with loader("ab") as old:
            assert next(iter(old)) == {"c": "a"}
            state = through_json(old.state_dict())
    with loader(["a", "b"]) as new:
        new.load_state_dict(state)
        assert "".join(row["c"] for row in new) == "babab"
    with loader(["ab"]) as other, pytest.raises(CheckpointError, match="filters"):
        other.load_state_dict(state)
