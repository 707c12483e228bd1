"""The columns and types of Parquet files: views, tensors, files that differ, and rows that repeat."""

import datetime
import io
import os
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, Loader, SourceError
from mploader.io.files import LocalFile
from mploader.sources.formats.parquet.dictionary_page import dictionary_of
from mploader.sources.formats.parquet.selection import Selection
from support import exact, plain, read
from support.server import Server
from support.tables import random_table


@pytest.fixture
def files(tmp_path):
    def write(*tables, **options):
        for number, table in enumerate(tables):
            pq.write_table(pa.table(table), tmp_path / f"{number}.parquet", **options)
        return tmp_path

    return write


def rows_of(path, *columns, **options):
    return plain(list(Dataset.from_parquet(path, *columns, **options)))


def test_only_an_unnamed_index_of_pandas_is_no_column(tmp_path):
    frame, path = pd.DataFrame({"x": [5, 6, 7]}, index=[9, 2, 4]), tmp_path / "a.parquet"
    frame.set_index(pd.Index(list("abc"), name="key"), append=True).to_parquet(path)
    assert rows_of(path)[0] == {"x": 5, "key": "a"}
    assert rows_of(path, ["__index_level_0__"])[0] == {"__index_level_0__": 9}


def can_write_list_views():
    try:
        pq.write_table(pa.table({"x": pa.array([], pa.list_view(pa.int8()))}), io.BytesIO())
    except NotImplementedError:
        return False
    return True


@pytest.mark.skipif(not can_write_list_views(), reason="this pyarrow cannot write list views")
@pytest.mark.parametrize(
    "kind", [pa.string_view(), pa.large_string(), pa.binary_view(), pa.large_binary()], ids=str
)
def test_views_and_large_types_are_filled_and_filtered(kind, files):
    a, b, fill = (t.encode() if "binary" in str(kind) else t for t in ["a", "b" * 40, "?"])
    lists = [[1, None], None, [2, 3]]
    path = files(
        {
            "t": pa.array([a, None, b], kind),
            "large": pa.array(lists, pa.large_list(pa.int8())),
            "view": pa.array(lists, pa.list_view(pa.int8())),
            "tags": pa.array([[a, None], [b], None], pa.large_list_view(kind)),
            "s": pa.array(
                [{"u": [a]}, None, {"u": []}], pa.struct({"u": pa.large_list_view(kind)})
            ),
        }
    )
    fills = {"t": fill, "large": 0, "view": 0, "tags": fill}
    rows = read(Dataset.from_parquet(path, fill_nulls=fills), 0)
    assert {key: plain([row[key] for row in rows]) for key in rows[0]} == {
        "t": [a, fill, b],
        "large": [[1, 0], [], [2, 3]],
        "view": [[1, 0], [], [2, 3]],
        "tags": [[a, fill], [b], []],
        "s": [{"u": [a]}, None, {"u": []}],
    }
    assert rows[0]["view"].dtype == np.int8
    for filters in [[("t", "=", b)], [("t", "in", [b])], [("t", ">", a)], pc.field("t") != a]:
        assert rows_of(path, ["t"], filters=filters) == [{"t": b}]


def test_null_floats_are_nan_wherever_numbers_are_arrays(files):
    kind = pa.float32()
    tensors = pa.array([[1, None], [3, 4]], pa.list_(kind, 2))
    table = {
        "x": pa.array([None, 2], kind),
        "list": pa.array([[1, None], [3, 4]], pa.list_(kind)),
        "struct": pa.array([{"y": None}, {"y": 2}], pa.struct({"y": kind})),
        "tensor": pa.fixed_shape_tensor(kind, (2, 1)).wrap_array(tensors),
    }
    single, pair = np.float32([np.nan, 2]), np.float32([[1, np.nan], [3, 4]])
    expected = {"x": single, "list": pair, "struct": {"y": single}, "tensor": pair[..., None]}
    for rows in [Dataset.from_parquet(files(table)), Dataset.from_tensor_slices(pa.table(table))]:
        np.testing.assert_equal(batch := next(iter(rows.batch(2))), expected)
        assert {batch[key].dtype for key in ("x", "list", "tensor")} == {np.dtype("float32")}


def test_tensors_have_their_shape_inside_structs_and_lists_and_as_hugging_face_writes_them(files):
    block = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(block)
    marked = {"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"}
    marked["ARROW:extension:metadata"] = '[[2, 3], "uint8"]'
    table = pa.table(
        {
            "struct": pa.StructArray.from_arrays([tensors], ["t"]),
            "list": pa.ListArray.from_arrays([0, 1, 2], tensors),
        }
    )
    nested = pa.list_(pa.list_(pa.uint8()))
    table = table.append_column(
        pa.field("hf", nested, metadata=marked), pa.array(block.tolist(), nested)
    )
    row = list(Dataset.from_parquet(files(table)))[1]
    assert exact([row["struct"]["t"], row["list"][0], row["hf"]]) == exact([block[1]] * 3)


def test_files_give_one_set_of_columns_in_one_set_of_types(files):
    block = np.arange(6, dtype=np.int16).reshape(1, 2, 3)
    old = {"Id": pa.array([1], pa.int8()), "x": [3], "t": pa.array(["a"]).dictionary_encode()}
    old |= {"s": [{"a": 1}], "none": [None]}
    new = {"x": [0.5], "id": [2], "t": pa.array(["b"], pa.string_view()), "s": [{"a": 2, "b": "b"}]}
    new |= {"none": ["c"], "n": [7], "w": [1.5], "ids": [[4]]}
    path = files(old, new | {"image": pa.FixedShapeTensorArray.from_numpy_ndarray(block)})
    first = next(iter(Dataset.from_parquet(path)))
    assert first["n"] is first["ids"] is first["image"] is None and np.isnan(first["w"])
    fills = {"n": -1, "w": 0, "ids": [9], "image": block[0] + 1}
    batches = read(Dataset.from_parquet(path, fill_nulls=fills).batch(1), 1)
    forms = [{k: getattr(v, "dtype", None) for k, v in batch.items()} for batch in batches]
    assert forms[0] == forms[1] and forms[0]["Id"] == np.int64 and forms[0]["x"] == np.float64
    assert plain(batches[0]) == {
        "Id": [1],
        "x": [3.0],
        "t": ["a"],
        "s": {"a": [1], "b": [None]},
        "none": [None],
        "n": [-1],
        "w": [0.0],
        "ids": [[9]],
        "image": (block + 1).tolist(),
    }
    assert not next(iter(Dataset.from_parquet(path, fill_nulls={"image": 0})))["image"].any()
    assert rows_of(path, ["id", "n"]) == [{"id": 1, "n": None}, {"id": 2, "n": 7}]
    assert rows_of(path, ["id"], filters=[("n", ">", 0)]) == [{"id": 2}]
    assert rows_of(path, ["id"], filters=pc.field("n").is_null()) == [{"id": 1}]
    assert [list(row) for row in rows_of(path, unify=False)] == [list(old), [*new, "image"]]


class Label(pa.ExtensionType):
    """Like most types defined in Python, it cannot be hashed."""

    def __init__(self):
        super().__init__(pa.string(), "tests.label")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, data):
        return cls()


def test_files_share_one_schema_whatever_their_notes_and_extension_types(files):
    table = pa.table({"x": Label().wrap_array(pa.array(["a"]))})
    path = files(*(table.replace_schema_metadata({"note": note}) for note in "ab"))
    pa.register_extension_type(Label())
    try:
        rows = Dataset.from_parquet(path)
        assert plain(list(rows.batch(2))) == [{"x": ["a", "a"]}]
    finally:
        pa.unregister_extension_type("tests.label")
    assert len({id(footer.selection) for footer in rows._node.footers}) == 1


def test_a_column_may_be_only_in_partitions_that_are_ruled_out(tmp_path):
    pq.write_to_dataset(pa.table({"day": [1], "x": [5]}), tmp_path, ["day"])
    pq.write_to_dataset(pa.table({"day": [2], "x": [6], "new": [7]}), tmp_path, ["day"])
    rows = rows_of(tmp_path, filters=[("day", "=", 1)], fill_nulls={"new": 0})
    assert rows == [{"x": 5, "new": 0, "day": 1}]


@pytest.mark.parametrize(
    ("one", "other"), [(1, "a"), (True, 2), (Decimal("0.1"), 0.5), (2**53 + 1, 0.5), ([1], 1)]
)
def test_types_that_no_one_type_holds_are_an_error(one, other, files):
    path = files({"x": [one], "id": [0]}, {"x": [other], "id": [1]})
    with pytest.raises(SourceError, match=r"column 'x' holds.*columns=.*unify=False"):
        rows_of(path)
    assert rows_of(path, ["id"]) == [{"id": 0}, {"id": 1}]
    assert rows_of(path, ["x"], unify=False) == [{"x": one}, {"x": other}]


def repeated(texts, picks):
    return pa.DictionaryArray.from_arrays(pa.array(picks, pa.int32()), texts)


LONG, COUNT = "x" * 40_000, 12_000
LATE = repeated(["a", LONG], [None] + [0] * 8999 + [1] * (COUNT - 9000))
LAYOUTS = {
    "text": lambda: (repeated([LONG], [0] * COUNT), {"store_schema": False}),
    "categories": lambda: (repeated([LONG], [0] * COUNT), {}),
    "after short ones": lambda: (LATE, {"store_schema": False}),
    "in a struct": lambda: (pa.StructArray.from_arrays([LATE], ["a"]), {"store_schema": False}),
    "in lists": lambda: (pa.ListArray.from_arrays([0, *range(COUNT + 1)], LATE), {}),
    "shared prefixes": lambda: (
        pa.chunked_array([pa.array([LONG] * 100)] * 40),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "numbers": lambda: (pa.chunked_array([pa.array([np.zeros(5000)] * 100)] * 30), {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_repeated_values_are_decoded_a_few_at_a_time(layout, files, monkeypatch):
    column, options = LAYOUTS[layout]()
    path, sizes, arrays_of = files({"x": column}, **options), [], Selection.arrays_of

    def measured(*arguments):
        arrays = arrays_of(*arguments)
        sizes.append(arrays["x"].get_total_buffer_size())
        return arrays

    monkeypatch.setattr(Selection, "arrays_of", measured)
    (last,) = Dataset.from_parquet(path).skip(len(column) - 1)
    assert plain(last["x"]) == column[-1].as_py() and max(sizes) < 70 << 20


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
def test_the_longest_value_is_read_from_a_dictionary_page_or_left_to_pyarrow(codec, files):
    rng = random.Random(0)
    usual = [rng.randbytes(n).hex().encode() for n in (16, 16, 3, 150, 128, 9, 4000)]
    plain_ones = {"usual": usual, "empty first": [b"", b"ab"], "empty last": [b"abc", b""]}
    odd = {"long": [b"x" * 70_000, b"y"], "like a length": [b"a\x02\0\0\0bc" * 9, b"d"]}
    odd |= {str(n): [bytes(rng.choices(b"\0\0\1a", k=k)) for k in (n, 3, 1)] for n in range(40)}
    columns = {name: (values * 9)[:9] for name, values in (plain_ones | odd).items()}
    path = files(columns, compression=codec, write_page_checksum=codec == "zstd") / "0.parquet"
    data, group = path.read_bytes(), pq.read_metadata(path).row_group(0)
    for number, (name, values) in enumerate(columns.items()):
        found = dictionary_of(group.column(number), lambda at, n: data[at : at + n])
        assert found == (len(set(values)), max(map(len, values))) or (name in odd and not found), (
            name
        )


@pytest.mark.parametrize("nested", [False, True])
def test_a_row_group_gives_the_same_rows_at_once_as_in_runs(nested, files):
    table = random_table(random.Random(0), 9000, ["int", "text", "list"])
    if nested:
        table = table.append_column("in", table.select(["id", "text"]).to_struct_array())
    rows = Dataset.from_parquet(files(table), filters=pc.field("int") > 0, fill_nulls={"text": "?"})
    kept = table.filter(pc.field("int") > 0).to_pylist()
    expected = [row | {"text": "?"} if row["text"] is None else row for row in kept]
    # From runs of the least size, through views of one decoding, to one run.
    for memory in ["100kB", "1MB", "2MB", "4MB", "1GB"]:
        assert plain(read(rows, 1, memory=memory, start_method="fork")) == expected


def test_repeated_texts_are_right_in_every_type_and_through_a_shuffle(files):
    rng, count = random.Random(0), 10_000
    texts = [rng.choice([None, "é", *(f"{n // 5000}{k}" for k in "abc")]) for n in range(count)]
    kinds = [pa.string(), pa.large_string(), pa.binary(), pa.string_view()]
    columns = {str(kind): pa.array(texts, kind) for kind in kinds}
    columns |= {"categories": pa.array(pd.Categorical(texts)), "id": range(count)}
    table = pa.table(columns | {"tested": texts, "filled": texts})
    every = table.to_pylist()
    kept = [row for row in every if row["tested"] not in (None, "0a")]
    options = {"filters": [("tested", "!=", "0a")], "fill_nulls": {"filled": "é"}}
    for given, expected in [({}, every), (options, kept)]:
        rows = Dataset.from_parquet(files(table, row_group_size=5000), **given)
        batches = read(rows.shuffle_blocks().batch(500), 1, start_method="fork")
        order = np.argsort(np.concatenate([batch["id"] for batch in batches]))
        got = {
            k: np.concatenate([batch[k] for batch in batches])[order] for k in table.schema.names
        }
        assert plain(got) == {name: [row[name] for row in expected] for name in got}


def test_a_dictionary_of_unique_ids_is_read_once(files, monkeypatch):
    ids = [None, *(random.Random(n).randbytes(16).hex() for n in range(6000))]
    path, counts, readinto = files({"id": ids}, write_page_checksum=True), [], LocalFile.readinto
    rows = Dataset.from_parquet(path)
    monkeypatch.setattr(
        LocalFile, "readinto", lambda *given: counts.append(readinto(*given)) or counts[-1]
    )
    assert [row["id"] for row in rows] == ids
    assert sum(counts) < 1.7 * (path / "0.parquet").stat().st_size


@pytest.mark.parametrize("unused", [1, 9000])
def test_a_dictionary_that_has_a_value_twice_keeps_its_codes(unused, files):
    words = ["one", "two", "six", *map(str, range(unused))]
    texts = pa.DictionaryArray.from_arrays([0, 1, 2] * 2000, words)
    path = files({"x": texts}, compression=None, store_schema=False, write_statistics=False)
    (path / "0.parquet").write_bytes((path / "0.parquet").read_bytes().replace(b"two", b"one"))
    assert rows_of(path) == [{"x": "one"}, {"x": "one"}, {"x": "six"}] * 2000


@pytest.mark.parametrize("rows_in_a_group", [1000, 600_000], ids=["at once", "in runs"])
def test_a_file_that_is_cut_short_while_it_is_read_is_an_error(rows_in_a_group, files):
    columns = {name: np.arange(600_000) for name in "abcd"}
    path = files(columns, row_group_size=rows_in_a_group, use_dictionary=False) / "0.parquet"
    batches = iter(Dataset.from_parquet(path).ignore_errors().batch(1000))
    got = [next(batches)]
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(SourceError, match=r"0\.parquet: its size has changed"):
        got.extend(batches)
    assert np.array_equal(np.concatenate([batch["d"] for batch in got]), range(1000 * len(got)))


def test_the_look_at_a_dictionary_fetches_nothing_twice(files):
    rng = random.Random(0)
    texts = [rng.randbytes(2000) for _ in range(600)]
    path = files({"x": repeated(texts, [n % 600 for n in range(3000)])}, store_schema=False)
    with (
        Server(path) as server,
        Loader(Dataset.from_parquet(f"{server.url}/0.parquet"), 0, memory="2MB") as loader,
    ):
        assert [row["x"] for row in loader] == texts * 5
        assert loader.stats().remote.bytes < 1.1 * (path / "0.parquet").stat().st_size


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.array([np.zeros(300_000)]), {}),
        (repeated(["x" * (2 << 20)], [0] * 40), {"store_schema": False}),
        (pa.array(["x" * 4000] * 1000), {"use_dictionary": False, "compression": "zstd"}),
    ],
    ids=["list", "text", "page"],
)
def test_what_unpacks_to_more_than_the_limit_is_refused(column, options, files):
    path = files({"x": column, "id": range(len(column))}, write_statistics=False, **options)
    with pytest.raises(SourceError, match=r"0\.parquet.*over max_record_bytes=1048576"):
        list(Dataset.from_parquet(path, max_record_bytes="1MiB").ignore_errors())
    assert len(rows_of(path, ["id"], max_record_bytes="1MiB")) == len(column)
    assert plain(next(iter(Dataset.from_parquet(path)))["x"]) == column[0].as_py()


def test_int96_timestamps_keep_their_range_and_their_digits(tmp_path):
    def write(times, **notes):
        nested = pa.StructArray.from_arrays([pa.array(range(len(times))), times], ["n", "t"])
        table = pa.table(
            {"t": times, "in": pa.ListArray.from_arrays(range(len(times) + 1), nested)}
        )
        table = table.replace_schema_metadata(notes)
        pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
        return tmp_path / "a.parquet"

    times = [datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None, datetime.datetime(1600, 1, 1)]
    for notes in ({}, {"org.apache.spark.version": "3.5.0"}):
        rows = Dataset.from_parquet(path := write(pa.array(times), **notes))
        assert [(row["t"], row["in"][0]["t"]) for row in rows] == list(zip(times, times))
        late = Dataset.from_parquet(
            path, ["t"], filters=[("t", ">", datetime.datetime(3000, 1, 1))]
        )
        assert [row["t"] for row in late] == times[:1]
    path = write(pa.array([1_000_000_001], pa.timestamp("ns")))
    for column in ("t", "in"):
        with pytest.raises(SourceError, match=f"{column}' has INT96.*int96_unit"):
            list(iter(Dataset.from_parquet(path, [column]).ignore_errors()))
    for unit, count in [("ns", 1_000_000_001), ("us", 1_000_000)]:
        (batch,) = Dataset.from_parquet(path, ["t"], int96_unit=unit).batch(1)
        assert batch["t"].astype("int64").tolist() == [count]


def test_the_type_that_is_advised_for_a_partition_works(tmp_path):
    folders = {"dt": "2024-01-02", "at": "2024-01-02 03:04:05", "lr": "0.5", "m": "01", "n": "7"}
    table = pa.table({"id": [1]} | {name: [value] for name, value in folders.items()})
    pq.write_to_dataset(table, tmp_path, list(folders))
    day, time = datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1)
    utc = time.replace(tzinfo=datetime.timezone.utc)
    for bounds in [{"dt": day}, {"at": time}, {"at": utc}, {"lr": 0.1}, {"n": "1", "m": 0}]:
        filters = [(name, ">", value) for name, value in bounds.items()]
        with pytest.raises(SourceError, match="partitioning=") as caught:
            Dataset.from_parquet(tmp_path, filters=filters)
        advice = str(caught.value).partition("partitioning=")[2].removesuffix(" changes that")
        types = eval(advice, {"pyarrow": pa})
        assert len(Dataset.from_parquet(tmp_path, filters=filters, partitioning=types)) == 1
    (row,) = Dataset.from_parquet(tmp_path, partitioning={"dt": datetime.date})
    assert row["dt"] == datetime.date(2024, 1, 2)
    with pytest.raises(SourceError, match=r"'n' holds int32$"):
        Dataset.from_parquet(tmp_path, filters=[("n", ">", day)])
