"""Every file source: its values, in parts, resumed, shuffled, and from an object store."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.sources.records import file_reader, stream
from support import exact, plain, python, read, through_json
from support.samples import BY_NAME, SAMPLES

PLAIN = list(BY_NAME)
GZIPPED = [f"a.{kind}.gz" for kind in ["txt", "jsonl", "csv", "tfrecord", "tar", "npy"]]


def sample(name):
    return BY_NAME[name.removesuffix(".gz")]


@pytest.fixture
def tiny_parts(monkeypatch):
    """Parts that end in the middle of records. Forked workers inherit this."""
    monkeypatch.setattr(stream, "BLOCK_BYTES", 1009)


@pytest.mark.parametrize("name", PLAIN + GZIPPED)
def test_values_at_any_worker_count(name, data):
    dataset = sample(name).source([data / name] * (1 if name == "images" else 2))
    serial = list(dataset)
    assert plain(serial) == sample(name).expected * (1 if name == "images" else 2)
    assert exact(read(dataset, 2)) == exact(serial)


@pytest.mark.parametrize("name", PLAIN + GZIPPED)
def test_in_parts_and_resumed(name, data, tiny_parts):
    dataset, expected = sample(name).source(data / name), sample(name).expected
    with Loader(dataset, 3, start_method="fork") as pooled, Loader(dataset, 0) as inline:
        states = [through_json(pooled.state_dict()) for _ in pooled]
        assert len(states) == len(expected)
        for step in [0, 1, len(states) // 3, len(states) - 2, len(states) - 1]:
            for loader in (inline, pooled):
                loader.load_state_dict(states[step])
                assert plain(list(loader)) == expected[step + 1 :]


@pytest.mark.parametrize("name", [name for name in PLAIN if name != "a.parquet"])
def test_len_indexing_and_a_full_shuffle(name, data):
    dataset, expected = sample(name).source(data / name), sample(name).expected
    order = list(Dataset.range(len(expected)).shuffle())
    assert len(dataset) == len(expected)
    assert plain(read(dataset.shuffle(), 2)) == [expected[index] for index in order]
    noisy = dataset.random_map(lambda _, rng: rng.random())
    assert noisy[17] == list(noisy)[17]


def test_streams_say_that_they_need_a_buffer(data):
    assert len(Dataset.from_parquet(data / "a.parquet")) == 300
    for dataset in [Dataset.from_text(data / "a.txt.gz"), Dataset.from_parquet(data / "a.parquet")]:
        with pytest.raises(ValueError, match="buffer_size"):
            dataset.shuffle()


def test_no_scan_is_made_until_it_is_needed(tmp_path, monkeypatch):
    (tmp_path / "big.txt").write_text("some words\n" * 500_000)
    starts, runs = [], file_reader.FileReader.read

    def watched(*arguments, **options):
        for run in runs(*arguments, **options):
            starts.append(run.starts[-1])
            yield run

    monkeypatch.setattr(file_reader.FileReader, "read", watched)
    assert len(list(Dataset.from_text(tmp_path / "big.txt").map(len).batch(2).take(3))) == 3
    assert max(starts) < 500_000


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tfrecord", "a.tar", "a.parquet", "a.txt.gz"])
def test_one_file_gives_work_to_every_worker(name, data, calls):
    read(sample(name).source(data / name).map(lambda _: calls(0)).sleep(5000), 3)
    assert len(calls.pids) == 3


def test_a_file_that_changed_size_is_refused_on_resume(tmp_path):
    path = tmp_path / "a.txt"
    for build in [
        Dataset.from_text,
        lambda p: Dataset.from_text(p).shuffle(),
        lambda p: Dataset.list_files(p).interleave(Dataset.from_text),
    ]:
        path.write_text("a\nb\nc\n")
        with Loader(build(path), 0) as loader:
            next(iter(loader))
            state = loader.state_dict()
        path.write_text("aa\nb\nc\n")
        with (
            Loader(build(path), 0) as loader,
            pytest.raises(CheckpointError, match=r"files have changed|a.txt has other content"),
        ):
            loader.load_state_dict(state)
            list(loader)


def test_parquet_types_do_not_depend_on_nulls_nearby(tmp_path):
    table = {
        "Number": pa.array([1, 2, None, 4], pa.int16()),
        "tokens": [[1], [2], [3, None], None],
        "ragged": [[1.5], [], [2.5, 3.5], None],
        "nested": [{"a": True}, {"a": False}, None, {"a": None}],
        "word": pa.array(["x", "y", "x", None]).dictionary_encode(),
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet", row_group_size=2)
    rows = read(Dataset.from_parquet(tmp_path / "t.parquet"), 1)
    assert plain(rows) == pa.table(table).to_pylist()
    assert [type(row["Number"]) for row in rows] == [np.int16, np.int16, type(None), np.int16]
    (batch,) = Dataset.from_parquet(tmp_path / "t.parquet", ["number"]).take(2).batch(2)
    assert exact(batch) == exact({"number": np.array([1, 2], np.int16)})
    with pytest.raises(SourceError, match=r"no column 'label'.*'tokens'"):
        list(Dataset.from_parquet(tmp_path / "t.parquet", ["label"]))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(5.0),
        np.asfortranarray(np.arange(12).reshape(4, 3)),
        np.zeros((0, 2)),
        np.zeros((2, 0)),
        np.ones(3, "i2,>f4"),
    ],
)
def test_npy_of_any_layout(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    assert exact(list(Dataset.from_npy(tmp_path / "a.npy"))) == exact(list(array))


def test_image_folders_that_are_not(tmp_path, data):
    with pytest.raises(SourceError, match="one for each class"):
        Dataset.from_image_folder(data / "images" / "ant")
    (tmp_path / "cat").mkdir()
    with pytest.raises(SourceError, match=r"\['cat'\] have no images"):
        Dataset.from_image_folder(tmp_path)


def test_a_missing_library_is_named(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(SourceError, match="pip install pyarrow"):
        Dataset.from_parquet(data / "a.parquet")
    with pytest.raises(SourceError, match="pip install pillow"):
        Dataset.from_image_folder(data / "images")


@pytest.mark.parametrize(
    "name", [name for name in PLAIN if name[:3] not in ("gnu", "pax")] + ["a.tar.gz"]
)
def test_mploader_run_reads_a_path(name, data):
    result = json.loads(
        python("-m", "mploader", "run", data / name, "--workers=1", "--json").stdout
    )
    assert result["elements"] == len(sample(name).expected)


SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def test_every_source_on_an_s3_server(data, monkeypatch):
    import s3fs

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        options = {
            "endpoint_url": endpoint,
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        fs = s3fs.S3FileSystem(**options)
        fs.call_s3("create_bucket", Bucket="bucket")
        names = [each.name for each in SAMPLES if each.name[:3] not in ("gnu", "pax")] + GZIPPED
        for name in names:
            fs.put(str(data / name), f"bucket/{name}", recursive=True)
        sources = [
            sample(name).source(f"s3://bucket/{name}", storage_options=options) for name in names
        ]
        lines = Dataset.from_text("s3://bucket/*.txt", storage_options=options).shuffle().take(9)
        everything = lines
        for source in sources:
            everything = everything.concatenate(source)
        expected = list(Dataset.from_text(data / "a.txt").shuffle().take(9))
        assert plain(read(everything, 2)) == expected + [
            x for name in names for x in sample(name).expected
        ]
        assert list(Dataset.list_files("s3://bucket/*.csv*", storage_options=options)) == [
            "s3://bucket/a.csv",
            "s3://bucket/a.csv.gz",
        ]
        with pytest.raises(SourceError, match=r"s3://bucket/none\.txt"):
            Dataset.from_text("s3://bucket/none.txt", storage_options=options)
