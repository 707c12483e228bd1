"""`from_arrow`. Parquet files of the same tables say which values are right."""

import datetime
import decimal
import io
import json
import os
import resource
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.graph import Context, Failure, Request
from mploader.graph.context import Execution
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.numbering import number_ops
from mploader.sources.formats.arrow import reader
from support.values import exact

ROWS = 60
WAYS = {
    "mapped": {"in_worker": True},
    "kept": {},
    "read": {"limits": Limits(budget=4)},
}
"""The executions in which rows reach the source in each of its ways."""


def write(path, table, rows=7, stream=False, **options):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def numbers(start=0, stop=ROWS):
    return pa.table({"n": range(start, stop), "text": [f"row {n}" for n in range(start, stop)]})


def fetched(dataset, indices, way):
    """In one request, with failures in their places."""
    context = Context.of_epoch(0, 0, number_ops(dataset._node), Execution(**WAYS[way]))
    return context.fetch(dataset._node, Request(np.asarray(indices), 0)).column.rows()


def assert_same(dataset, expected):
    shuffled = np.random.default_rng(0).permutation(len(expected)).tolist()
    assert len(dataset) == len(expected)
    for way in WAYS:
        for order in (range(len(expected)), [*shuffled, *shuffled[:3]], shuffled[:1]):
            rows = fetched(dataset, order, way)
            assert repr(exact(rows)) == repr(exact([expected[row] for row in order])), way


def every_type():
    def column(value, kind=None, nulls=True):
        # The last batches have no nulls, and so no bitmap.
        rows = [None if nulls and n < 30 and n % 4 == 1 else value(n) for n in range(ROWS)]
        return pa.array(rows, kind)

    def word(n):
        return "é" * (n % 5 * 3)

    def items(n):
        return list(range(n, n + n % 4))

    day, category = datetime.datetime(2020, 1, 1), pa.dictionary(pa.int8(), pa.string())
    images = np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3)
    return pa.table(
        {
            "int": column(int, pa.int16()),
            "whole": column(int, pa.uint64(), nulls=False),
            "float": column(float, pa.float32()),
            "bool": column(lambda n: n % 3 == 0),
            "null": pa.nulls(ROWS),
            "text": column(word),
            "large": column(word, pa.large_string()),
            "view": column(word, pa.string_view()),
            "bytes": column(lambda n: b"\0" * n),
            "bytes view": column(lambda n: bytes(range(n)), pa.binary_view()),
            "fixed": column(lambda n: b"%03d" % n, pa.binary(3)),
            "decimal": column(lambda n: decimal.Decimal(n) / 4, pa.decimal128(9, 2)),
            "time": column(lambda n: day + datetime.timedelta(n), pa.timestamp("us", "UTC")),
            "date": column(lambda n: day.date() + datetime.timedelta(n)),
            "duration": column(datetime.timedelta),
            "list": column(items),
            "large list": column(items, pa.large_list(pa.uint8())),
            "list view": column(items, pa.list_view(pa.int32())),
            "pair": column(lambda n: [n, -n], pa.list_(pa.float64(), 2), nulls=False),
            "nested": column(lambda n: [items(n), None, []]),
            "words": column(lambda n: [word(n), None] * (n % 3)),
            "struct": column(lambda n: {"bytes": b"x" * n, "more": {"on": n > 9, "at": items(n)}}),
            "map": column(lambda n: [(word(n), n)] * (n % 2), pa.map_(pa.string(), pa.int8())),
            "category": column(word).cast(category),
            "categories": column(lambda n: [word(n)] * (n % 3), pa.list_(category)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "json": pa.json_().wrap_array(column(json.dumps)),
            "__index_level_0__": column(int, nulls=False),
        }
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream": True},
        {"compression": "lz4"},
        {"stream": True, "compression": "zstd"},
        {"stream": True, "use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4},
    ],
    ids=str,
)
def test_every_type_has_the_values_of_from_parquet(tmp_path, options):
    pq.write_table(table := every_type(), tmp_path / "a.parquet")
    paths = [
        write(tmp_path / "a.arrow", table[:25], **options),
        write(tmp_path / "b.arrow", table[:0], **options),
        write(tmp_path / "c.arrow", table[25:], 20, **options),
    ]
    for columns in (None, ["Tensor", "categories", "bytes_view", "__index_level_0__"]):
        expected = Dataset.from_parquet(tmp_path / "a.parquet", columns)
        assert_same(Dataset.from_arrow(paths, columns), list(expected))
        assert Dataset.from_arrow(paths, columns)._node.schema == expected._node.schema


def test_differing_schemas_and_partitions_are_as_in_from_parquet(tmp_path):
    tables = {
        "day=1": pa.table({"N": pa.array(range(30), pa.int8())}),
        "day=2": numbers(),
        "day=3": numbers().select(["text", "n"]),
        "day=4": numbers(),
    }
    for name, table in tables.items():
        for kind in ("arrow", "parquet"):
            (tmp_path / kind / name).mkdir(parents=True)
        write(tmp_path / "arrow" / name / "a", table, compression="lz4" if "4" in name else None)
        pq.write_table(table, tmp_path / "parquet" / name / "a")
    (tmp_path / "arrow" / "README.md").write_text("notes")
    assert_same(
        Dataset.from_arrow(tmp_path / "arrow"), list(Dataset.from_parquet(tmp_path / "parquet"))
    )
    write(tmp_path / "arrow" / "day=4" / "a", pa.table({"n": ["one"]}))
    with pytest.raises(SourceError, match=r"column 'N' holds int8 in .*, and string in"):
        Dataset.from_arrow(tmp_path / "arrow")
    with pytest.raises(SourceError, match="no column 'other'; the file has"):
        Dataset.from_arrow(tmp_path / "arrow", ["other"])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_dictionary_may_grow_or_be_replaced_in_a_stream(tmp_path, compression):
    dictionaries = [["a", "b"], ["a", "b", "c"], ["x"], ["x"], ["x", None, "z"]]
    words = pa.chunked_array(
        pa.DictionaryArray.from_arrays([len(each) - 1, None, 0, len(each) // 2], each)
        for each in dictionaries
    )
    table = pa.table({"unread": words, "word": words})
    options = {"stream": True, "emit_dictionary_deltas": True, "compression": compression}
    paths = [write(tmp_path / "a", table, **options), write(tmp_path / "b", table[8:], **options)]
    expected = [{"word": word} for word in words.to_pylist()]
    assert_same(Dataset.from_arrow(paths, ["word"]), expected + expected[8:])


def test_a_type_that_parquet_lacks_can_be_left_out(tmp_path):
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1]), pa.array(["a"])])
    runs = pa.RunEndEncodedArray.from_arrays([1], [5])
    path = write(tmp_path / "a", pa.table({"union": union, "runs": runs, "n": [7]}))
    with pytest.raises(SourceError, match=r"column 'union' holds sparse_union.*columns="):
        Dataset.from_arrow(path)
    assert list(Dataset.from_arrow(path, ["n"])) == [{"n": 7}]


def test_folders_of_save_to_disk(tmp_path):
    import datasets
    import PIL.Image

    from mploader import vision

    pixels = np.arange(ROWS * 12, dtype=np.uint8).reshape(ROWS, 2, 2, 3)
    features = {"n": datasets.Value("int64"), "grid": datasets.Array3D((2, 2, 3), "uint8")}
    saved = datasets.Dataset.from_dict(
        {"n": range(ROWS), "grid": pixels, "image": list(map(PIL.Image.fromarray, pixels))},
        datasets.Features(features | {"image": datasets.Image()}),
    )
    saved.to_parquet(tmp_path / "a.parquet")
    expected = list(Dataset.from_parquet(tmp_path / "a.parquet"))
    chosen = saved.with_format("numpy", ["grid", "n"])
    splits = datasets.DatasetDict(train=saved, test=chosen)
    splits.save_to_disk(root := tmp_path / "splits", num_shards={"train": 3, "test": 1})
    train, test = root / "train", root / "test"
    datasets.load_from_disk(train).shuffle(0)
    assert list(train.glob("cache-*.arrow"))
    assert_same(rows := Dataset.from_arrow(train), expected)
    assert len(Dataset.from_arrow(train / "*.arrow")) == ROWS
    assert list(Dataset.from_arrow(train / "cache-*.arrow")[0]) == ["indices"]
    assert np.array_equal([row["grid"] for row in rows], pixels)
    assert np.array_equal([vision.decode_image(row["image"]) for row in rows], pixels)

    assert list(Dataset.from_arrow(test)[0]) == ["n", "grid"]
    assert len(Dataset.from_arrow([train, test], ["image"])) == 2 * ROWS
    with pytest.raises(SourceError, match=r"differ in the columns.*columns="):
        Dataset.from_arrow([train, test])
    with pytest.raises(SourceError, match=r"splits \['test', 'train'\].*splits/train"):
        Dataset.from_arrow(root)
    for folder in (root, train):
        with pytest.raises(SourceError, match=r"save_to_disk.*Dataset.from_arrow"):
            Dataset.load(folder)

    state = json.loads((train / "state.json").read_text())
    state["_data_files"].reverse()
    (train / "state.json").write_text(json.dumps(state))
    assert [row["n"] for row in Dataset.from_arrow(train)][::20] == [40, 20, 0]
    for name, message in [
        ("data-00001-of-00003.arrow", "lists .*data-00001.*which its folder lacks"),
        ("state.json", "no state.json.*with a glob"),
        ("dataset_info.json", "2 of 3 shards"),
    ]:
        (train / name).unlink()
        with pytest.raises(SourceError, match=message):
            Dataset.from_arrow(train)


def test_other_files_are_named_for_what_they_are(tmp_path):
    pq.write_table(numbers(), parquet := io.BytesIO())
    stream = write(tmp_path / "a", numbers(), stream=True).read_bytes()
    for content, message in [
        (parquet.getvalue(), "use from_parquet"),
        (b"FEA1" + bytes(99), "version 1 of Feather"),
        (pa.compress(stream, "gzip", asbytes=True), "unpack it"),
        (b"n,text\n1,a\n", "not an Arrow or Feather file"),
        (b"", "not an Arrow or Feather file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (stream * 2, "more in it after the end"),
    ]:
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(SourceError, match=message):
            list(Dataset.from_arrow(tmp_path / "a"))
    Dataset.range(3).save(tmp_path / "store", workers=0)
    with pytest.raises(SourceError, match=r"Dataset.load"):
        Dataset.from_arrow(tmp_path / "store")


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_file_gives_its_whole_batches_and_then_an_error(tmp_path, stream):
    content = write(tmp_path / "a", numbers(0, 21), stream=stream).read_bytes()
    other, counts = write(tmp_path / "b", numbers(90, 92)), set()
    for size in [*range(0, len(content), 56), len(content) - 8, len(content) - 1]:
        (tmp_path / "a").write_bytes(content[:size])
        dataset = Dataset.from_arrow([tmp_path / "a", other])
        *rows, failure, one, two = fetched(dataset, range(len(dataset)), "mapped")
        assert [row["n"] for row in [*rows, one, two]] == [*range(len(rows)), 90, 91]
        assert str(tmp_path / "a") in str(failure) and ("cut off" in str(failure) or size < 8)
        counts.add(len(rows))
    assert counts == ({0, 7, 14, 21} if stream else {0})


def test_a_damaged_offset_costs_only_its_rows(tmp_path):
    table = pa.table({"ids": [[n] * 1000 for n in range(7)]})
    content = write(tmp_path / "a", table).read_bytes()
    offsets = np.arange(8, dtype=np.int32) * 1000
    damaged = np.where(offsets == 3000, np.int32(1 << 30), offsets)
    (tmp_path / "a").write_bytes(content.replace(offsets.tobytes(), damaged.tobytes()))
    dataset = Dataset.from_arrow(tmp_path / "a")
    with pytest.raises(SourceError, match="a: it is damaged"):
        list(dataset)
    assert [row["ids"][0] for row in dataset.ignore_errors()] == [0, 1, 4, 5, 6]


@pytest.mark.seeds(2)
def test_no_damage_crashes_or_depends_on_the_way_of_reading(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = every_type().select(["bool", "view", "nested", "map", "categories", "list view"])[:4]
    options = {"stream": seed % 2, "compression": "lz4" if seed % 4 > 1 else None}
    content = write(tmp_path / "a", table, 2, **options).read_bytes()
    for _ in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        damaged.tofile(tmp_path / "a")
        try:
            dataset = Dataset.from_arrow(tmp_path / "a")
        except SourceError:
            continue
        together = fetched(dataset, range(len(dataset)), "mapped")
        alone = [fetched(dataset, [row], "read")[0] for row in range(len(dataset))]
        for one, other in zip(together, alone, strict=True):
            assert type(one) is type(other) and (type(one) is Failure or repr(one) == repr(other))


@pytest.mark.parametrize("change", ["cut", "replaced"])
def test_a_file_that_changes_is_an_error_that_is_not_skipped(tmp_path, change):
    dataset = Dataset.from_arrow(path := write(tmp_path / "a", numbers()))
    order = range(ROWS - 1, 0, -1)
    assert all(fetched(dataset, order, way)[0]["n"] == ROWS - 1 for way in WAYS)
    if change == "cut":
        os.truncate(path, 0)
    else:
        write(tmp_path / "b", numbers().take(np.arange(ROWS) ^ 1)).replace(path)
    for way in WAYS:
        assert all(
            "since the dataset was built" in str(row) for row in fetched(dataset, order, way)
        )
    with pytest.raises(SourceError, match="since the dataset was built"):
        list(dataset.ignore_errors())


def test_no_file_is_mapped_outside_workers_and_descriptors_suffice(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{n}", numbers(2 * n, 2 * n + 2), 1) for n in range(300)]
    dataset, order = Dataset.from_arrow(paths), np.random.default_rng(0).permutation(600).tolist()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(map(int, os.listdir("/dev/fd"))) + 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        for way in WAYS:
            assert [row["n"] for row in fetched(dataset, order, way)] == order
            monkeypatch.setattr(reader, "_maps", None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_compressed_batches_are_kept_within_a_bound_and_past_it_there_is_a_warning(tmp_path):
    table = pa.table({"n": range(4000), "filling": [bytes(1000)] * 4000})
    dataset = Dataset.from_arrow(write(tmp_path / "a", table, 250, compression="lz4"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows, memory in [(dataset.shuffle(), "1GiB"), (dataset, "4MiB")]:
            assert sorted(row["n"] for row in Loader(rows, 0, memory=memory)) == list(range(4000))
    dataset = Dataset.from_arrow(tmp_path / "a")
    with pytest.warns(match=r"decompresses whole record batches.*1.0 MiB"):
        assert len({row["n"] for row in Loader(dataset.shuffle().take(99), 0, memory="4MiB")}) == 99
    kept = reader._kept
    assert kept.nbytes <= 2**20 + kept._largest
    loader = Loader(dataset.shuffle().take(99), 1, memory="4MiB", start_method="fork")
    with loader, pytest.warns(match="decompresses whole record batches"):
        assert len(list(loader)) == 99


def test_workers_lanes_states_traces_splits_and_caches(tmp_path):
    (folder := tmp_path / "data").mkdir()
    paths = [write(folder / f"{n}.arrow", numbers(100 * n, 100 * n + 100)) for n in range(3)]
    dataset = Dataset.from_arrow(folder)
    batches = dataset.shuffle().batch(10).lanes(3)
    expected = [batch["n"].tolist() for batch in Loader(batches, 0)]
    assert sorted(np.concatenate(expected)) == list(range(300))
    with Loader(batches, 2) as loader:
        iterator = iter(loader)
        assert [next(iterator)["n"].tolist() for _ in range(4)] == expected[:4]
        state, (origins,) = loader.state_dict(), loader.trace()
        assert [batch["n"].tolist() for batch in iterator] == expected[4:]
    places = [(str(paths[n // 100]), n % 100) for n in expected[4]]
    assert [(origin.file, origin.record) for origin in origins] == places

    shutil.copytree(folder, tmp_path / "moved")
    resumed = Loader(Dataset.from_arrow(tmp_path / "moved").shuffle().batch(10).lanes(3), 0)
    resumed.load_state_dict(state)
    assert [batch["n"].tolist() for batch in resumed] == expected[4:]

    def held_out(paths):
        return {row["n"] for row in Dataset.from_arrow(paths).split([0.8, 0.2])[1]}

    assert len(held_out(paths) ^ held_out(paths[::-1])) == 0 < len(held_out(paths))

    def cached(columns=None):
        return list(Dataset.from_arrow(folder, columns).cache(tmp_path / "cache"))[100]

    assert cached() == cached() == {"n": 100, "text": "row 100"} and cached(["n"]) == {"n": 100}
    write(paths[1], numbers(500, 600))
    assert cached(["n"]) == {"n": 500}
    with pytest.raises(CheckpointError, match=r"1.arrow has other content"):
        Loader(Dataset.from_arrow(folder).shuffle().batch(10).lanes(3), 0).load_state_dict(state)


@pytest.mark.parametrize("pattern", ["", "*.arrow"])
def test_only_the_caches_of_datasets_are_left_out(tmp_path, pattern):
    names = ["a", "cache-0123456789abcdef", "cache-0123456789abcdef_00000_of_00002", "cache-misses"]
    for name in names:
        write(tmp_path / f"{name}.arrow", pa.table({"file": [name]}))
    read = lambda: [row["file"] for row in Dataset.from_arrow(tmp_path / pattern)]
    assert read() == ["a", "cache-misses"]
    (tmp_path / "a.arrow").rename(tmp_path / "data-00000-of-00001.arrow")
    assert read() == ["a"]
