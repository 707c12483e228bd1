"""More files than descriptors or memory allow for, and what happens when either runs out."""

import errno
import os
import resource
import tracemalloc
from contextlib import contextmanager
from itertools import islice

import pytest

from mploader import Dataset, Error, Loader, SourceError
from mploader.io.damage import source_error
from mploader.runtime.pool.supervisor import Supervisor
from support import ROOT, python, read
from support.shards import FORMATS, number, source, write_shards


@contextmanager
def descriptors(spare):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare if spare else 0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_mixture_of_more_files_than_may_be_open(suffix, workers, tmp_path):
    paths = write_shards(tmp_path, suffix, 130, rows=6, width=30_000)
    parts = [source(suffix)(path).map(number) for path in paths]
    with descriptors(spare=80):
        got = read(Dataset.sample_from_datasets(parts).ignore_errors(), workers, memory="1MiB")
    assert sorted(got) == list(range(130 * 6))


@pytest.mark.parametrize("suffix", ["txt", "csv", "tar", "tfrecord"])
def test_each_of_many_open_files_holds_little(suffix, tmp_path):
    (path,) = write_shards(tmp_path, suffix, 1, rows=300, width=4000)
    mixture = Dataset.sample_from_datasets([source(suffix)(path) for _ in range(100)])
    tracemalloc.start()
    try:
        assert len(read(mixture, 0, limit=400)) == 400
        assert tracemalloc.get_traced_memory()[1] < 70e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_lack_of_descriptors_is_raised_and_reading_then_goes_on(suffix, tmp_path):
    write_shards(tmp_path, suffix, 40)
    numbers = source(suffix)(tmp_path / "*").map(number)
    for dataset in [numbers.ignore_errors(), numbers.shuffle(7).batch(3).ignore_errors().unbatch()]:
        expected = list(iter(dataset))
        with Loader(dataset, 0) as loader:
            elements = iter(loader)
            got = list(islice(elements, 5))
            with pytest.raises(SourceError, match="ulimit"), descriptors(spare=0):
                got.extend(elements)
            assert got + list(elements) == expected


@pytest.mark.parametrize("suffix", ["txt", "tar", "npy", "parquet"])
def test_a_lack_of_descriptors_is_kept_in_no_index_or_listing(suffix, tmp_path, monkeypatch):
    paths = write_shards(tmp_path, suffix, 3)
    dataset, opener = source(suffix)(paths), os.open

    def short_for_one(path, *arguments, **options):
        if str(path) == str(paths[1]):
            raise OSError(errno.EMFILE, "Too many open files")
        return opener(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SourceError, match="ulimit"):
        patch.setattr(os, "open", short_for_one)
        len(dataset if suffix in ("txt", "tar") else source(suffix)(paths))
    assert len(dataset) == 30
    with pytest.raises(OSError, match="Too many"), descriptors(spare=0):
        source(suffix)(tmp_path / "*")


ADVICE = {errno.EMFILE: "ulimit -n", errno.ENFILE: "fs.file-max", errno.ENOMEM: "smaller `memory`"}


@pytest.mark.parametrize("code", ADVICE)
def test_each_shortage_has_its_own_advice(code, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    def advice_in(caught):
        return [each for each, advice in ADVICE.items() if advice in str(caught.value)]

    dataset = Dataset.from_text(write_shards(tmp_path, "txt", 1))
    with monkeypatch.context() as patch, pytest.raises(SourceError) as caught:
        patch.setattr(os, "open", fail)
        list(dataset)
    assert advice_in(caught) == [code]
    monkeypatch.setattr(Supervisor, "resize", fail)
    with Loader(dataset, 1, start_method="fork") as loader, pytest.raises(Error) as caught:
        list(loader)
    assert advice_in(caught) == [code]


def test_a_memory_error_is_no_lack_of_descriptors():
    for error in [MemoryError(), ValueError("zstd decompress error: Allocation error")]:
        message = str(source_error("a.txt", error))
        assert "smaller `memory`" in message and "ulimit" not in message


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, "Too many open files")])
def test_a_shortage_in_a_function_is_not_skipped(error, workers):
    def load(x):
        if x in (2, 3):
            raise ValueError(x) if x == 2 else error
        return x

    with Loader(Dataset.range(6).map(load).batch(2).ignore_errors(), workers) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(type(error)):
            next(batches)
        assert next(batches).tolist() == [4, 5]


@pytest.mark.timeout(630)
def test_memory_does_not_grow_with_the_files_read(effort):
    arguments = ["--shards", 300 * effort, "--formats", "txt,tar"]
    result = python("-m", "support.shard_soak", *arguments, cwd=ROOT / "tests", timeout=600)
    assert "stayed flat" in result.stdout
