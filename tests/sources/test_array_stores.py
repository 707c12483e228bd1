"""HDF5 and Zarr arrays in `from_source` and `from_tensor_slices`."""

import io
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest

from mploader import CheckpointError, Dataset, ElementError, Loader, SourceError
from mploader.io.remote import retries
from support import exact, plain, read, through_json
from support.server import BUCKET, Server

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:The data type .* Zarr V3")

COUNT, CHUNK = 100, 8
ROWS = np.arange(COUNT * 3, dtype=np.int64).reshape(COUNT, 3) + 1
TEXTS = [f"née {n}" for n in range(COUNT)]
BOTH = [Dataset.from_source, Dataset.from_tensor_slices]


def objects(items):
    return np.fromiter(items, object, COUNT)


def in_hdf5(folder, values=ROWS, **options):
    with h5py.File(folder / "rows.h5", "w") as file:
        chunks = (CHUNK, *values.shape[1:])
        file.create_dataset("x", data=values, **{"chunks": chunks, "compression": "gzip"} | options)
    return h5py.File(folder / "rows.h5")["x"]


def in_zarr(folder, values=ROWS, **options):
    options = {"chunks": (CHUNK, *values.shape[1:]), "overwrite": True} | options
    return zarr.create_array(folder / "rows.zarr", data=values, **options)


def scattered(dataset):
    """Runs of rows that are consecutive, shuffled and repeated."""
    repeated = dataset.weighted_sample(np.ones(len(dataset)), 150)
    return dataset.concatenate(dataset.shuffle()).concatenate(repeated)


def assert_like_numpy(stored, values):
    for build in BOTH:
        got, expected = scattered(build(stored)), scattered(build(values))
        assert exact(list(got)) == exact(list(expected))
        assert got.element_spec == expected.element_spec
        if values.dtype != object:
            assert exact(list(got.batch(7))) == exact(list(expected.batch(7)))


FIXED = {
    "numbers": ROWS[:, 0],
    "big-endian": ROWS.astype(">f4"),
    "wide": np.arange(COUNT * 3000.0).reshape(COUNT, 3, 1000),
    "bytes": np.array([text.encode() for text in TEXTS]),
    "compound": np.array([(n, n / 2) for n in range(COUNT)], [("a", "<i2"), ("b", "<f8")]),
}


@pytest.mark.parametrize("name", FIXED)
def test_values_are_those_of_numpy(name, tmp_path):
    values = FIXED[name]
    assert_like_numpy(
        in_zarr(tmp_path, values, zarr_format=2, chunks=(32, *values.shape[1:])), values
    )
    for options in [{}, {"chunks": None, "compression": None}]:
        with (stored := in_hdf5(tmp_path, values, **options)).file:
            assert_like_numpy(stored, values)


def test_variable_lengths_views_and_shards(tmp_path):
    runs = objects(np.arange(n % 5, dtype=np.int32) for n in range(COUNT))
    pairs = np.array(
        [(n, b"x" * n) for n in range(COUNT)], [("n", "i4"), ("s", h5py.string_dtype())]
    )
    with h5py.File(tmp_path / "kinds.h5", "w") as file:
        file["texts"], file["pairs"] = TEXTS, pairs
        file.create_dataset("runs", data=runs, dtype=h5py.vlen_dtype(np.int32))
        file.create_dataset("swapped", (COUNT,), h5py.vlen_dtype(np.dtype(">i4")))
        for row, run in enumerate(runs):
            file["swapped"][row] = run.astype(">i4")
        file.create_dataset("cells", (COUNT,), np.dtype("3i8"))[:] = ROWS
    with h5py.File(tmp_path / "kinds.h5") as file:
        assert_like_numpy(file["texts"], objects(text.encode() for text in TEXTS))
        assert_like_numpy(file["texts"].asstr(), objects(TEXTS))
        assert_like_numpy(file["runs"], runs)
        assert_like_numpy(file["swapped"], runs)
        assert_like_numpy(file["cells"], ROWS)
        assert_like_numpy(file["pairs"].fields("n"), pairs["n"])
        assert plain(list(Dataset.from_source(file["pairs"]).shuffle())) == plain(
            list(Dataset.from_source(pairs).shuffle())
        )
        assert list(Dataset.from_source(file).take(1).map(list)) == [list(file)]
    texts = np.array(TEXTS, "T" if hasattr(np.dtypes, "StringDType") else "U")
    assert_like_numpy(in_zarr(tmp_path, texts, chunks=(50,)), texts)
    assert_like_numpy(in_zarr(tmp_path, ROWS, chunks=(16, 2), shards=(64, 4)), ROWS)


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_workers_read_them_beside_numpy_and_resume(method, tmp_path):
    def pipeline(*arrays):
        data = {"stored": arrays, "n": np.arange(COUNT), "text": TEXTS}
        return Dataset.from_tensor_slices(data).shuffle().batch(8)

    local = in_zarr(tmp_path)
    with zarr.storage.ZipStore(tmp_path / "rows.zip", mode="w") as store:
        zipped = zarr.create_array(store, data=ROWS)
    with Server(tmp_path) as server:
        remote = zarr.open_array(f"{server.url}/rows.zarr", mode="r")
        hdf5, held = in_hdf5(tmp_path), zarr.array(ROWS)
        dataset = pipeline(hdf5, hdf5.astype("f4"), local, zipped, remote, held)
        expected = read(pipeline(ROWS, ROWS.astype("f4"), *[ROWS] * 4), 0)
        with Loader(dataset, 2, start_method=method) as loader, Loader(dataset, 0) as inline:
            got = list(islice(batches := iter(loader), 5))
            hdf5.file.close()
            inline.load_state_dict(through_json(loader.state_dict()))
            assert exact(got + list(batches)) == exact(expected) == exact(got + list(inline))


def test_each_chunk_is_fetched_once_for_a_run(tmp_path):
    fetched = Counter()

    class Counting(zarr.storage.WrapperStore):
        async def get(self, key, *arguments, **options):
            fetched[key] += 1
            return await super().get(key, *arguments, **options)

    array = zarr.open_array(Counting(in_zarr(tmp_path).store))
    (stored,) = Dataset.from_source(array)._node.arrays
    fetched.clear()
    rows = np.array([99, 3, 17, 3, 0, 98, 16])
    assert (stored.read(rows)[0] == ROWS[rows]).all()
    assert fetched == {"c/0/0": 1, "c/2/0": 1, "c/12/0": 1}


def test_a_huge_array_is_not_loaded(tmp_path):
    shape, chunks = (10**8, 1000), (100, 1000)
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=chunks, fillvalue=7)
    huge = zarr.create_array({}, shape=shape, chunks=chunks, dtype="f4", fill_value=7)
    rows = Dataset.from_tensor_slices((h5py.File(tmp_path / "huge.h5")["x"], huge)).shuffle()
    assert (np.array(read(rows, 0, 5)) == 7).all()


def test_a_damaged_chunk_fails_only_its_rows(tmp_path):
    with (hdf5 := in_hdf5(tmp_path)).file:
        offset = hdf5.id.get_chunk_info(2).byte_offset
    with open(tmp_path / "rows.h5", "r+b") as file:
        file.seek(offset)
        file.write(b"damage")
    array = in_zarr(tmp_path)
    (tmp_path / "rows.zarr/c/5/0").write_bytes(b"damage")
    hdf5 = h5py.File(tmp_path / "rows.h5")["x"]
    rows = Dataset.from_tensor_slices((hdf5, array, np.arange(COUNT))).shuffle()
    got = read(rows.ignore_errors(), 0)
    assert sorted(n for *_, n in got) == [n for n in range(COUNT) if n // CHUNK not in (2, 5)]
    assert all((a == ROWS[n]).all() and (b == ROWS[n]).all() for a, b, n in got)
    for stored, where in [(hdf5, "rows.h5:/x, rows 16 to 23"), (array, "zarr, rows 40 to 47")]:
        with pytest.raises(SourceError, match=where):
            list(Dataset.from_source(stored))


def test_an_outage_or_a_lost_store_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.001)
    local = Dataset.from_source(in_zarr(tmp_path)).ignore_errors()
    with Server(tmp_path) as server:
        rows = Dataset.from_source(zarr.open_array(f"{server.url}/rows.zarr", mode="r"))
        for status in (500, 403):
            with Loader(rows.ignore_errors(), 0, retries=1) as loader:
                server.fault = lambda _, status=status: status
                with pytest.raises(SourceError, match=f"answered {status}"):
                    list(loader)
            server.fault = lambda _: None
        faults = [503, 503]
        server.fault = lambda _: faults.pop() if faults else None
        assert plain(list(rows)) == ROWS.tolist()
    shutil.rmtree(tmp_path / "rows.zarr")
    with pytest.raises(SourceError, match="not there any more"):
        list(local)


def test_files_that_cannot_be_opened_again(tmp_path):
    def rows(file):
        return Dataset.from_source(file.create_dataset("x", data=ROWS)).ignore_errors()

    with h5py.File(tmp_path / "written.h5", "w") as file:
        written, array = rows(file), file["x"]
        assert plain(read(written, 0)) == ROWS.tolist()
        with pytest.raises(SourceError, match="open for writing"):
            read(written, 1, start_method="fork")
    with pytest.raises(SourceError, match="open for writing"):
        list(written)
    with pytest.raises(SourceError, match="is closed"):
        Dataset.from_source(array)
    with h5py.File("none", "w", driver="core", backing_store=False) as file:
        held = rows(file)
        assert plain(read(held, 1, start_method="fork")) == ROWS.tolist()
        with pytest.raises(SourceError, match="it is in memory"):
            read(held, 1)
    with h5py.File(io.BytesIO((tmp_path / "written.h5").read_bytes())) as file:
        assert plain(list(Dataset.from_source(file["x"]))) == ROWS.tolist()
    with zarr.storage.ZipStore(tmp_path / "rows.zip", mode="w") as store:
        zipped = Dataset.from_source(zarr.create_array(store, data=ROWS))
        with pytest.raises(SourceError, match="open for writing"):
            read(zipped, 1, start_method="fork")
        assert plain(list(zipped)) == ROWS.tolist()


def edit(array, row):
    """Returns the array as it is then."""
    if isinstance(array, zarr.Array) or array.file.mode != "r":
        array[row] = -array[row]
        return array
    path = array.file.filename
    array.file.close()
    with h5py.File(path, "r+") as file:
        edit(file["x"], row)
    return h5py.File(path)["x"]


@pytest.mark.parametrize("store", [in_hdf5, in_zarr])
def test_a_state_notices_an_edit(store, tmp_path):
    array = store(tmp_path)
    with Loader(before := Dataset.from_source(array), 0) as loader:
        next(iter(loader))
        state = through_json(loader.state_dict())
    with pytest.raises(CheckpointError, match=r"rows\..*has other elements"):
        Loader(Dataset.from_source(edit(array, 50)), 0).load_state_dict(state)
    if store is in_hdf5:
        with pytest.raises(SourceError, match="since the dataset was built"):
            list(before.ignore_errors())


def in_written_hdf5(folder):
    return h5py.File(folder / "rows.h5", "w").create_dataset("x", data=ROWS)


@pytest.mark.parametrize("store", [in_hdf5, in_written_hdf5, in_zarr, lambda _: zarr.array(ROWS)])
@pytest.mark.parametrize(("build", "key"), list(zip(BOTH, ["v1", None])))
def test_a_cache_hits_until_an_edit(store, build, key, tmp_path):
    def check(array):
        rows = build(array).cache(tmp_path / "cache", key=key)
        assert plain(list(rows)) == array[:].tolist()
        return len([each for each in (tmp_path / "cache").iterdir() if each.is_dir()])

    array = store(tmp_path)
    assert check(array) == check(array) == 1
    check(edit(array, 50))


def test_a_cache_sees_edits_in_s3_in_parts_and_behind_a_function(tmp_path):
    local = in_zarr(tmp_path)
    layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
    with (part := in_hdf5(tmp_path)).file, h5py.File(tmp_path / "all.h5", "w") as file:
        layout[:] = h5py.VirtualSource(part)
        file.create_virtual_dataset("x", layout)
    with Server(tmp_path) as server:
        url = f"s3://{BUCKET}/rows.zarr"
        remote = zarr.open_array(url, mode="r", storage_options=server.s3_options)
        for _ in range(2):
            with h5py.File(tmp_path / "all.h5") as file:
                sources = [Dataset.from_source(remote), Dataset.from_source(file["x"])]
                sources.append(Dataset.range(1).flat_map(lambda _: list(local[:])))
                for n, rows in enumerate(sources):
                    assert plain(list(rows.cache(tmp_path / f"cache{n}"))) == local[:].tolist()
            edit(local, 50)
            edit(h5py.File(tmp_path / "rows.h5")["x"], 50).file.close()


def test_split_and_trace_are_those_of_numpy(tmp_path):
    names = objects(f"{n // 2}.jpg" for n in range(COUNT))
    stored = in_hdf5(tmp_path, names, dtype=h5py.string_dtype()).asstr(), in_zarr(tmp_path)
    results = []
    for data in (stored, (names, ROWS)):
        _, held_out = Dataset.from_tensor_slices(data).split([0.7, 0.3])
        with Loader(held_out.shuffle().batch(4), 0) as loader:
            (step,) = loader.trace(1)
            results.append(
                [(each.record, plain(each.value)) for each in step] + plain(list(loader))
            )
    assert results[0] == results[1]


def test_advice_for_other_objects(tmp_path):
    class Rows:
        def __getitem__(self, index):
            return ROWS[index]

    with pytest.raises(TypeError, match="needs __len__, which Rows lacks"):
        Dataset.from_source(Rows())
    assert plain(list(Dataset.range(COUNT).map(Rows().__getitem__))) == ROWS.tolist()
    Rows.shape = ROWS.shape
    assert plain(list(Dataset.from_source(Rows()))) == ROWS.tolist()
    with pytest.raises(ValueError, match=r"it is a Rows.*from_source"):
        Dataset.from_tensor_slices(Rows())
    with pytest.raises(ValueError, match="same leading dimension"):
        Dataset.from_tensor_slices((in_zarr(tmp_path), ROWS[1:]))
    with pytest.raises(ValueError, match="it is a scalar"):
        Dataset.from_source(zarr.array(np.array(1)))


@pytest.mark.parametrize("source", BOTH)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_of_a_compound_table_has_its_fields(source, workers, tmp_path):
    table = np.array([(n, n / 2) for n in range(COUNT)], [("a", "<i2"), ("b", "<f8")])
    for rows in map(source, (table, in_hdf5(tmp_path, table))):
        for dataset in (rows, rows.map(lambda row: row)):
            batches = read(dataset.batch(7), workers)
            assert np.concatenate([batch["a"] for batch in batches]).tolist() == [*range(COUNT)]
            assert {batch.dtype for batch in batches} == {table.dtype}


@pytest.mark.parametrize("source", BOTH)
@pytest.mark.parametrize("path", ["rows.h5", "s3://b/rows?key=hunter2", "*.txt", "data", Path("x")])
def test_a_path_is_not_taken_for_its_characters(source, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises((TypeError, ElementError), match=r"h5py\.File") as refusal:
        source(path)
    assert "hunter2" not in str(refusal.value)
    assert "".join(Dataset.from_source("To be, and/or not.")) == "To be, and/or not."
