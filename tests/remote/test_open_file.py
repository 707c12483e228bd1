"""`open_file` gives a file's bytes in few requests, and no library can hide a read that has failed."""

import asyncio
import gc
import io
import os
import random
import traceback
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mploader import Dataset, Loader, SourceError, open_file
from mploader.media.sources import Source, decoding, expect
from support.server import Server

KIB, MIB = 1 << 10, 1 << 20
CONTENT = random.Random(0).randbytes(24 * MIB)
SMALL = 200 * KIB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opened")
    (folder / "large").write_bytes(CONTENT)
    (folder / "empty").touch()
    for number in range(6):
        (folder / str(number)).write_bytes(CONTENT[number : number + SMALL])
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.write(folder / "0", "0")
    return folder


@pytest.fixture
def served(folder):
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize("way", ["local", "http", "s3", "zip", "no ranges", "no lengths", "cache"])
def test_any_seeks_and_reads_give_what_a_plain_file_gives(way, served, tmp_path, monkeypatch):
    served.ranges, served.lengths = not way.startswith("no"), way != "no lengths"
    if way == "cache":
        monkeypatch.setenv("MPLOADER_CACHE_DIR", str(tmp_path))
    name = "large" if way in ("local", "http", "cache") else "0"
    url = {
        "local": served.folder / name,
        "s3": f"s3://bucket/{name}",
        "zip": f"zip://{name}::{served.folder}/all.zip",
    }.get(way, f"{served.url}/{name}")
    rng, content = random.Random(way), (served.folder / name).read_bytes()
    plain = io.BytesIO(content)
    with open_file(url, served.s3_options if way == "s3" else None) as file:
        assert isinstance(file, io.BufferedIOBase) and file.seekable() and not file.writable()
        for _ in range(40):
            near = max(0, plain.tell() + rng.randint(-9999, 9999))
            offset = rng.choice([near, rng.randrange(len(content) + 9), 0])
            assert file.seek(offset) == plain.seek(offset)
            count = rng.choice([0, 1, 5000, 70_000, 400_000])
            assert file.read(count) == plain.read(count) and file.tell() == plain.tell()
        file.seek(-99_999, os.SEEK_END)
        assert file.read() == content[-99_999:] and file.read(1) == b""
    assert file.closed and open_file(f"{served.url}/empty").read() == b""


def test_libraries_take_it(server, served):
    with open_file(f"{server.url}/0.parquet") as file:
        assert pq.read_table(file) == pq.read_table(server.folder / "0.parquet")
    with open_file(f"{server.url}/0.npy") as file:
        assert np.array_equal(np.load(file), np.load(server.folder / "0.npy"))
    with (
        open_file(f"{server.url}/images/0/0.png") as file,
        Image.open(server.folder / "images/0/0.png") as image,
    ):
        assert Image.open(file).tobytes() == image.tobytes()
    with open_file(f"{served.url}/all.zip") as file:
        assert zipfile.ZipFile(file).read("0") == CONTENT[:SMALL]
    with io.TextIOWrapper(open_file(f"{server.url}/0.csv")) as text:
        assert text.readline() == "n,text\n"


def read_in_steps(file, start, end):
    file.seek(start)
    pieces = [file.read(32 * KIB) for _ in range(start, end, 32 * KIB)]
    assert b"".join(pieces) == CONTENT[start:end]


def test_requests_follow_what_is_read(served):
    with open_file(f"{served.url}/large") as file:
        read_in_steps(file, 0, 32 * KIB)
        assert len(served.log) == 1 and served.take_log() == (1, 64 * KIB)
        read_in_steps(file, 8 * MIB, 9 * MIB)
        assert served.take_log() == (3, MIB)
        expect(file, 12 * MIB, 15 * MIB)
        read_in_steps(file, 12 * MIB, 15 * MIB)
        assert served.take_log() == (1, 3 * MIB)
    with open_file(f"{served.url}/large") as file:
        read_in_steps(file, 0, len(CONTENT))
    requests, sent = served.take_log()
    assert requests <= 8 and sent == len(CONTENT)


def middle(url):
    with open_file(url) as file:
        file.seek(8 * MIB)
        return file.read(SMALL)


async def middle_in_a_thread(url):
    return await asyncio.to_thread(middle, url)


@pytest.mark.parametrize(
    ("workers", "fn", "threads"), [(1, middle, None), (0, middle, 2), (0, middle_in_a_thread, 2)]
)
def test_it_has_its_loaders_cache_and_statistics(workers, fn, threads, served, tmp_path):
    dataset = Dataset.from_source([f"{served.url}/large"]).map(fn, threads=threads)
    with Loader(dataset, workers, start_method="fork", cache_dir=tmp_path) as loader:
        assert list(loader) == list(loader) == [CONTENT[8 * MIB :][:SMALL]]
        assert served.take_log() == (1, MIB)
        assert loader.stats().remote.bytes == MIB and loader.stats().remote.cache_hits


def blocks(url):
    """As a decoder in C does, it takes an error for the end, and gives what it has."""
    file = open_file(url)
    for _ in range(4):
        block = b""
        with suppress(Exception):
            block += file.read(10 * KIB)
            block += file.read(40 * KIB)
        yield block


def swallowing(url):
    return b"".join(blocks(url))


def rewrapping(url):
    if len(content := swallowing(url)) < SMALL:
        raise ValueError("invalid data")
    return content


async def swallowing_async(url):
    return await asyncio.to_thread(swallowing, url)


class Files:
    def __init__(self, urls):
        self.urls = urls

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return swallowing(self.urls[index])


class FilesAtOnce(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


PIPELINES = {
    "map": lambda urls: Dataset.from_source(urls).map(swallowing),
    "rewrapped": lambda urls: Dataset.from_source(urls).map(rewrapping),
    "filter": lambda urls: Dataset.from_source(urls).filter(lambda u: len(swallowing(u)) == SMALL),
    "threads": lambda urls: Dataset.from_source(urls).map(swallowing, threads=3),
    "async": lambda urls: Dataset.from_source(urls).map(swallowing_async),
    "batched": lambda urls: Dataset.from_source(urls).map(
        lambda run: [len(swallowing(url)) for url in run], batched=True
    ),
    "list": lambda urls: Dataset.from_source(urls).flat_map(lambda url: list(blocks(url))),
    "iterator": lambda urls: Dataset.from_source(urls).flat_map(blocks),
    "interleave": lambda urls: Dataset.from_source(urls).interleave(blocks, 2),
    "generator": lambda urls: Dataset.from_generator(
        lambda: (block for url in urls for block in blocks(url))
    ),
    "source": lambda urls: Dataset.from_source(Files(urls)),
    "getitems": lambda urls: Dataset.from_source(FilesAtOnce(urls)),
}


def fails_past_the_start(handler):
    return 503 if handler.path.endswith("/3") and "=0-" not in handler.headers["Range"] else None


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in PIPELINES), ("map", 2), ("iterator", 2)]
)
def test_a_hidden_fault_is_raised_and_the_loader_goes_on(name, workers, served):
    def pipeline(root):
        return PIPELINES[name]([f"{root}/{number}" for number in range(6)]).ignore_errors()

    got, served.fault = [], fails_past_the_start
    with Loader(pipeline(served.url), workers, start_method="fork", retries=1) as loader:
        elements = iter(loader)
        for _ in range(2):
            with pytest.raises(SourceError, match=r"/3: the server .* 503 .* last of 2 tries"):
                while True:
                    got.append(next(elements))
        served.fault = lambda handler: None
        got += elements
        assert not loader.stats().skipped
    assert got == list(pipeline(served.url))


@pytest.mark.parametrize("root", ["http", "s3"])
def test_retries_change_no_draw_of_the_function(root, served):
    options, faults = served.s3_options if root == "s3" else None, iter([503, "drop", None] * 9)
    url = f"{served.url if root == 'http' else 's3://bucket'}/0"
    dataset = Dataset.range(3).map(lambda _: (open_file(url, options).read(), random.random()))
    wanted = list(dataset)
    served.fault = lambda handler: next(faults, None)
    assert list(dataset) == wanted


def test_a_fault_while_a_resume_skips_items_is_no_changed_generator(served):
    dataset = PIPELINES["generator"]([f"{served.url}/3", f"{served.url}/4"])
    with Loader(dataset, 0, retries=0) as loader:
        elements = iter(loader)
        head, state = [next(elements) for _ in range(3)], loader.state_dict()
        loader.load_state_dict(state)
        served.fault, elements = fails_past_the_start, iter(loader)
        with pytest.raises(SourceError, match="503"):
            next(elements)
        served.fault = lambda handler: None
        assert head + list(elements) == list(dataset)


@pytest.mark.parametrize("kind", [Files, FilesAtOnce])
def test_the_drop_in_raises_a_hidden_fault(kind, served):
    from mploader.torch import DataLoader

    served.fault = lambda handler: fails_past_the_start(handler) and 403
    with pytest.raises(SourceError, match="403"):
        list(DataLoader(kind([f"{served.url}/2", f"{served.url}/3"]), 2))


def test_a_cache_keeps_nothing_that_a_fault_has_cut_short(served, tmp_path):
    dataset = PIPELINES["map"]([f"{served.url}/2", f"{served.url}/3"]).cache(tmp_path)
    served.fault = fails_past_the_start
    with pytest.raises(SourceError, match="503"), Loader(dataset, 0, retries=0) as loader:
        list(loader)
    served.fault = lambda handler: None
    assert list(map(len, dataset)) == [SMALL, SMALL]


def test_the_end_of_a_with_block_raises_it_and_a_function_may_then_handle_it(served):
    def careful(url):
        try:
            with open_file(url) as file, suppress(Exception):
                return file.read()
        except SourceError as error:
            return "".join(traceback.format_exception(error))

    served.fault = lambda handler: None if "=0-" in handler.headers["Range"] else 403
    url = f"{served.url}/3?token=hunter2"
    for text in (careful(url), *Dataset.from_source([url]).map(careful)):
        assert "403 Forbidden" in text and "hunter2" not in text


def test_only_a_missing_file_is_skipped(served):
    gone = [f"{served.url}/none", served.folder / "none", served.folder, served.folder / "0/0"]
    for path in gone:
        with pytest.raises(SourceError, match=str(path)) as caught:
            open_file(path)
        assert isinstance(caught.value, FileNotFoundError)
    assert list(Dataset.from_source(gone).map(middle).ignore_errors()) == []
    served.fault = lambda handler: 401
    for url in (f"{served.url}/0", "unknown://file"):
        with pytest.raises(SourceError, match=url):
            list(Dataset.from_source([url]).map(middle).ignore_errors())


@pytest.mark.parametrize("change", ["local", "replaced", "removed"])
def test_a_file_that_changes_while_it_is_open_is_never_skipped(change, scratch):
    (path := scratch.folder / "file").write_bytes(CONTENT[:SMALL])

    def read(url):
        file = open_file(url)
        file.read(9)
        path.unlink() if change == "removed" else path.write_bytes(CONTENT[1 : SMALL + 1])
        os.utime(path, (1, 1)) if path.exists() else None
        return file.read()

    dataset = Dataset.from_source([path if change == "local" else f"{scratch.url}/file"])
    with pytest.raises(SourceError, match="changed or removed since it was opened"):
        list(dataset.map(read).ignore_errors())


def test_an_open_file_works_on_both_sides_of_a_fork(served):
    with open_file(f"{served.url}/large") as file:
        expect(file, MIB, len(CONTENT))
        read_in_steps(file, MIB, 2 * MIB)

        def piece(number):
            read_in_steps(file, 2 * MIB, 9 * MIB)
            return gc.collect() * 0

        with Loader(Dataset.range(2).map(piece), 1, start_method="fork") as loader:
            assert list(loader) == [0, 0] and loader.stats().remote.bytes >= 7 * MIB
        served.take_log()
        read_in_steps(file, 2 * MIB, len(CONTENT))
        assert served.take_log() == (0, 0)


def test_files_that_are_dropped_leave_no_descriptors(served):
    def count_after(times):
        for number in range(times):
            open_file(f"{served.url}/{number % 6}").read()
            open_file(served.folder / "0").read(1)
        return len(os.listdir("/dev/fd"))

    assert count_after(2) + 2 >= count_after(50)


def test_each_kind_of_source_gives_its_bytes(served):
    path, content = served.folder / "0", CONTENT[:SMALL]
    with open(path, "rb") as file, open_file(f"{served.url}/0") as remote:
        file.read(5)
        unkept = [content, bytearray(content), file, remote, {"bytes": content, "path": "gone.mp4"}]
        kept = [path, str(path), f"{served.url}/0?sig=hunter2", {"bytes": None, "path": str(path)}]
        for given in unkept + kept:
            source = Source.of(given)
            with source.open() as first, source.open() as second:
                assert first.read(9) == content[:9] and second.read() == content
                assert first.read() == content[9:]
            assert source.size == SMALL and "hunter2" not in source.name
            assert (source.key is None) == any(given is each for each in unkept)
        assert not (file.closed or remote.closed)
    for wrong in (None, io.StringIO(), {"array": 1}):
        with pytest.raises(TypeError, match="a source"):
            Source.of(wrong)


def test_a_sources_key_changes_with_its_file(scratch):
    keys = []
    for content in (b"old", b"new"):
        (scratch.folder / "file").write_bytes(content)
        both = scratch.folder / "file", f"{scratch.url}/file"
        keys += [Source.of(given).key for given in both * 2]
    assert len(set(keys)) == 4


def test_decoding_names_the_file_and_raises_the_hidden_error_of_any_file():
    class Failing(io.BytesIO):
        def read(self, count=-1):
            raise ConnectionResetError

    with pytest.raises(SourceError, match="clip: KeyError"), decoding("clip", KeyError):
        raise KeyError
    with pytest.raises(ConnectionResetError), decoding("clip"), suppress(Exception):
        Source.of(Failing(b"123")).open().read(1)
