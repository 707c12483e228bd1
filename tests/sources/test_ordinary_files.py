"""Files as people have them, and messages that say where the trouble is."""

import errno
import glob
import gzip
import io
import logging
import os
import subprocess
import tarfile
import traceback

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zstandard

from mploader import Dataset, Loader, SourceError, WorkerCrashed
from mploader.io.files import LocalFile
from mploader.sources.formats import npy
from mploader.sources.records import stream
from support import by_old_rules, exact, plain, read
from support.shards import FORMATS, number, source, write_shard, write_shards


@pytest.mark.parametrize("size", [1000, 10**8])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_whose_size_changes_while_it_is_read(suffix, size, tmp_path):
    count = 20_000 if suffix == "parquet" else 6000  # A smaller row group is read at once.
    path = write_shard(tmp_path / f"a.{suffix}", range(count), width=999)
    elements = iter(source(suffix)(path).map(number))
    got = [next(elements)]
    os.truncate(path, size)
    with pytest.raises(SourceError, match="size has changed"):
        got.extend(elements)
    assert got == list(range(len(got)))


def test_zstd_files_that_are_cut_joined_or_have_a_long_window(tmp_path):
    lines = b"".join(b"%d\n" % (index * 7919 % 100_003) for index in range(50_000))
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    long = packer.compress(lines) + packer.flush()
    (tmp_path / "a.zst").write_bytes(long + zstandard.compress(b"") + zstandard.compress(b"end"))
    assert read(Dataset.from_text(tmp_path / "a.zst"), 1) == [*lines.decode().split(), "end"]
    (tmp_path / "a.zst").write_bytes(long[:-9])
    with pytest.raises(SourceError, match="cut off"):
        list(Dataset.from_text(tmp_path / "a.zst"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_npy_headers(pack, tmp_path):
    path = tmp_path / ("a.npy" if pack is bytes else "a.npy.gz")

    def rows(content):
        path.write_bytes(pack(content))
        return list(Dataset.from_npy(path))

    def header(shape):
        fields = {"descr": "<i8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
        return file.getvalue()

    array = np.array([(1, 2.5)], [("größe 中", "<i4"), ("b", "<f8")])
    np.lib.format.write_array(file := io.BytesIO(), array, version=(3, 0))
    assert exact(rows(file.getvalue())) == exact(list(array))
    for content, said in [
        (header((-5,)), "shape"),
        (header((3, -1)) + bytes(99), "shape"),
        (header((1 << 63, 0)), "shape"),
        (header((3,)) + bytes(16), "cut off"),
        (b"\x93NUMPY\x02\x00\xf0\xff\xff\xff" + bytes(99), "claims"),
    ]:
        with pytest.raises(SourceError, match=said):
            rows(content)
    with pytest.raises(SourceError, match=r"row 3: there is more in it.*several times"):
        rows((header((2,)) + bytes(16)) * 2)
    (plain := tmp_path / "tokens.npy").write_bytes((header((2,)) + bytes(16)) * 2)
    tokens = Dataset.from_source([plain]).flat_map(lambda each: Dataset.from_tokens(each, 1))
    for dataset in (Dataset.from_npy(path), tokens):
        with pytest.raises(SourceError, match="several times"):
            list(iter(dataset.ignore_errors()))
    assert list(Dataset.from_npy(path, first_array=True)) == [0, 0]
    assert [*iter(by_old_rules(Loader(Dataset.from_npy(path), 0)))] == [0, 0]


def test_npy_headers_are_parsed_one_at_a_time(tmp_path, monkeypatch):
    parse, locked = np.lib.format.read_array_header_2_0, []
    monkeypatch.setattr(
        np.lib.format,
        "read_array_header_2_0",
        lambda *given, **options: locked.append(npy._parsing.locked()) or parse(*given, **options),
    )
    assert len(Dataset.from_npy(write_shards(tmp_path, "npy", 3))) == 30 and locked == [True] * 3


def test_what_exists_is_literal_and_the_rest_is_as_in_glob(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        "run[1]/a.txt",
        "run1/a.txt",
        "x/run[1]/b.txt",
        "x/run1/b.txt",
        "y/run1/b.txt",
        "a::b.txt",
        "x/.h/c.txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for pattern, names in {
        "run[1]/*.txt": ["run[1]/a.txt"],
        f"file://{tmp_path}/run[1]/*.txt": ["run[1]/a.txt"],
        f"file://{tmp_path}/run[1]/a.txt": ["run[1]/a.txt"],
        "run[12]/*.txt": ["run1/a.txt"],
        "*/run[1]/*": ["x/run[1]/b.txt", "y/run1/b.txt"],
        "a::b.txt": ["a::b.txt"],
        "a:*": ["a::b.txt"],
    }.items():
        assert list(Dataset.from_text(pattern)) == names, pattern
        assert list(Dataset.list_files(pattern).flat_map(Dataset.from_text)) == names, pattern
    for pattern in [
        "**",
        "**/*.txt",
        "./**/b.*",
        "x//*/?.txt",
        "*/**/*",
        f"{tmp_path}/*/.h/*",
        "x/../y/**",
        "**/**/b.txt",
    ]:
        expected = {path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)}
        assert list(Dataset.list_files(pattern)) == sorted(expected), pattern


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv"])
def test_other_content_is_named(suffix, tmp_path):
    path = tmp_path / "a"
    for other in ["tar", "parquet", "npy"]:
        content = write_shard(tmp_path / f"b.{other}", range(3)).read_bytes()
        path.write_bytes(gzip.compress(content))
        with pytest.raises(SourceError, match=f"from_{other}"):
            list(source(suffix)(path, compression="gzip"))
    for text in ['"a"\n"b"\n', '"привет"\n"мир"\n', '"上海市"\n"北京市"\n']:
        for encoding in ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]:
            path.write_bytes(text.encode(encoding))
            with pytest.raises(SourceError, match=f'no BOM, so pass encoding="{encoding}"'):
                list(source(suffix)(path))
            assert list(source(suffix)(path, encoding=encoding))


@pytest.mark.parametrize(
    "content", [b"one\0two\0\nthree\0\n", b"abc\n\0\0\0\0", b"a\0", "é\0 ü\n".encode()]
)
def test_text_with_some_nuls_is_still_text(content, tmp_path):
    (tmp_path / "a").write_bytes(content)
    assert list(Dataset.from_text(tmp_path / "a")) == content.decode().splitlines()


@pytest.mark.parametrize(
    "options",
    [
        "--format=gnu",
        "--format=oldgnu",
        *(f"--format=pax --sparse-version={v}" for v in ("0.0", "0.1", "1.0")),
    ],
)
def test_sparse_tar_members(options, tmp_path):
    name = "n" * 120
    with open(tmp_path / f"{name}.bin", "wb") as file:
        for hole in range(40):
            file.seek(hole << 16)
            file.write(b"%d" % hole)
    (tmp_path / "z.txt").write_text("after")
    command = ["tar", *options.split(), "-Scf", "s.tar", f"{name}.bin", "z.txt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = [
        {"__key__": name, "bin": (tmp_path / f"{name}.bin").read_bytes()},
        {"__key__": "z", "txt": b"after"},
    ]
    dataset = Dataset.from_tar(tmp_path / "s.tar")
    assert list(dataset) == [dataset[0], dataset[1]] == expected
    assert (
        list(
            Dataset.from_tar(tmp_path / "s.tar", max_record_bytes="1MB").ignore_errors(
                too_large=True
            )
        )
        == expected[1:]
    )


def write_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return path


@pytest.mark.parametrize("workers", [0, 1])
def test_slices_of_tables_and_columns(workers):
    columns = {
        "n": [1, 2, 3],
        "t": ["a", None, "c"],
        "gaps": [1, None, 3],
        "lists": [[1], [2, 3], []],
    }
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    frame = pd.DataFrame(columns, index=[2, 1, 4]).astype({"t": "string", "gaps": "Int64"})
    table = pa.concat_tables([pa.table(columns).slice(0, 1), pa.table(columns).slice(1)])
    for given in [
        frame,
        dict(frame),
        table,
        table.combine_chunks().to_batches()[0],
        dict(zip(columns, table.columns)),
    ]:
        got = read(Dataset.from_tensor_slices(given), workers)
        assert plain(got) == rows and type(got[0]["n"]) is np.int64
    others = frame.index, pd.Categorical(["x", "y", "x"]), pa.array([0.5, 1, 2])
    assert read(Dataset.from_tensor_slices(others), workers)[2] == (4, "x", 2.0)
    with pytest.raises(ValueError, match="several columns called 'a'"):
        Dataset.from_tensor_slices(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("workers", [0, 1])
def test_names_cannot_drive_the_terminal(workers, tmp_path, caplog):
    evil = "\x1b]0;title\x07"
    twice = Dataset.from_tar(write_tar(tmp_path / f"{evil}.tar", [f"k{evil}.jpg"] * 2))
    failing = Dataset.range(1).map(lambda x: 1 // int(x), name=evil)
    shown = [repr(failing)]
    for attempt in [
        lambda: read(twice, workers),
        lambda: read(Dataset.from_tar(write_tar(tmp_path / "b", [f".{evil}/a.x"])), workers),
        lambda: read(failing, workers),
        lambda: read(Dataset.range(1).map(lambda _: os._exit(1), name=evil), 1),
        lambda: Dataset.from_text(tmp_path / f"missing{evil}"),
        lambda: Dataset.range(1).filter(bool, name=evil).shuffle(),
    ]:
        with pytest.raises(Exception) as caught:
            attempt()
        shown.append("".join(traceback.format_exception(caught.value)))
    with caplog.at_level(logging.DEBUG):
        read(twice.concatenate(failing).ignore_errors(), workers)
    for text in [*shown, *caplog.messages]:
        assert "\x1b" not in text and "\\x1b" in text


PLACES = {
    "txt": "line 8",
    "txt.gz": "line 8",
    "jsonl": "line 8",
    "csv": "line 9",
    "tfrecord": "record 8",
    "tar": "sample 8",
    "npy": "row 8",
    "parquet": "row 8",
    "arrow": "row 8",
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("suffix", FORMATS)
def test_an_error_after_interleave_names_the_file_and_line(suffix, workers, tmp_path):
    paths = write_shards(tmp_path, suffix, 5)
    inners = [source(suffix)]
    if suffix not in ("txt.gz", "parquet"):
        inners.append(lambda path: source(suffix)(path).shuffle())
    for inner in inners:
        rows = Dataset.from_source(paths).interleave(inner, 3).shuffle(9)
        with pytest.raises(ZeroDivisionError) as caught:
            read(rows.map(lambda row: 1 // (number(row) - 37)).batch(4), workers)
        assert f"at {paths[3]}, {PLACES[suffix]}," in caught.value.__notes__[0]


def test_later_blocks_crashes_and_statistics_name_the_file_too(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 20)
    paths = write_shards(tmp_path, "txt", 2)
    with pytest.raises(ZeroDivisionError) as caught:
        read(Dataset.from_text(paths).map(lambda row: 1 // (int(row) - 17)), 0)
    assert f"{paths[1]}, line 8," in caught.value.__notes__[0]
    crashing = lambda path: Dataset.from_text(path).map(lambda row: int(row) != 10 or os._exit(1))
    with pytest.raises(WorkerCrashed, match=r"0001\.txt, line 1,"):
        read(Dataset.from_source(paths).flat_map(crashing), 1, start_method="fork")
    with Loader(Dataset.from_text(paths[0]).sleep(1000), 1, start_method="fork") as loader:
        list(loader)
        assert str(paths[0]) in loader.stats().slowest[0].source


def test_the_rest_of_a_file_is_called_lost_only_if_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 300_000)
    path, readinto = write_shard(tmp_path / "a.txt", range(9000), width=99), LocalFile.readinto

    def bad_sector(self, buffer):
        if self.tell() <= 450_000 < self.tell() + len(buffer):
            raise OSError(errno.EIO, "Input/output error")
        return readinto(self, buffer)

    monkeypatch.setattr(LocalFile, "readinto", bad_sector)
    assert read(Dataset.from_text(path).map(int).ignore_errors(), 0)[-1] == 8999
    assert "to byte 600,000, it cannot be read" in caplog.text and "rest" not in caplog.messages[
        0
    ].replace(str(path), "")
