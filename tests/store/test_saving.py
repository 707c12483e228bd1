"""Stores through kills, full disks, damage and other file systems."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import pyarrow.ipc
import pytest

from mploader import CheckpointError, Dataset, Error, Loader, SourceError
from mploader.runtime.pool.starting import Settings
from mploader.store import encoded_parts, writer
from mploader.store.format.encode import encode
from mploader.store.format.folder import Folder
from mploader.store.format.part import part_bytes
from mploader.store.save import save
from support import exact, python, read, script
from support.server import Server


def rows(count=2000):
    return Dataset.range(count).map(lambda n: {"n": int(n), "ids": np.full(300, n)})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.arrow")}


PIPELINES = {
    "indexed": lambda d: d.shuffle(),
    "stream": lambda d: d.filter(lambda row: row["n"] % 9).shuffle(50),
    "lanes": lambda d: d.filter(lambda row: row["n"] % 9).shuffle(20).lanes(3),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_save_goes_on_after_an_error_and_gives_the_same_files(
    name, tmp_path, calls, erratic_sizes
):
    def fussy(row):
        if calls(row["n"]) == 1500 and not (tmp_path / "fixed").exists():
            raise KeyError("boom")
        return row

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    PIPELINES[name](rows().map(dict)).save(whole, workers=0)
    dataset = PIPELINES[name](rows().map(fussy))
    assert [row["n"] for row in Dataset.load(whole)].index(1500) > 256
    with pytest.raises(KeyError, match="boom"):
        dataset.save(broken, workers=2)
    with pytest.raises(SourceError, match="unfinished; run its save again"):
        Dataset.load(broken)
    with pytest.raises(FileExistsError, match="unfinished store of something else"):
        rows(5).save(broken)
    before = stamps(broken)
    (tmp_path / "fixed").touch()
    calls.path.write_text("")
    dataset.save(broken, workers=1)
    assert before and before.items() <= stamps(broken).items()
    assert name == "lanes" or len(calls.values) < 1900  # A lane's buffer replays much of so few.
    assert exact(list(Dataset.load(broken))) == exact(list(dataset))
    assert contents(broken) == contents(whole)


JOB = """
    import os, resource, signal, sys
    import numpy as np
    from mploader import Dataset

    def make(n):
        if n == 1200 and os.path.exists("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(300 if n < 600 else 900, n)

    if os.path.exists("FULL"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    dataset = Dataset.range(1500).map(make)
    endless = dataset.repeat()
"""


@pytest.mark.parametrize("fault", ["KILL", "FULL"])
def test_the_command_goes_on_after_a_kill_or_a_full_disk(fault, tmp_path):
    script(tmp_path, JOB, "job.py")
    command = ["-m", "mploader", "save", "job.py:dataset", "out", "--workers", "0"]
    # A file sets the fault off: an environment variable would be part of the function's key.
    (tmp_path / fault).touch()
    first = python(*command, cwd=tmp_path, check=False)
    (tmp_path / fault).unlink()
    assert first.returncode == (-signal.SIGKILL if fault == "KILL" else 1)
    assert fault == "KILL" or ("cannot write" in first.stderr and "Traceback" not in first.stderr)
    before = stamps(tmp_path / "out")
    assert "Saved 1,500 elements" in python(*command, cwd=tmp_path).stdout
    assert before and before.items() <= stamps(tmp_path / "out").items()
    assert [row[0] for row in Dataset.load(tmp_path / "out")] == list(range(1500))
    assert "holds a finished store" in python(*command, cwd=tmp_path, check=False).stderr
    assert "1,500 elements" in python("-m", "mploader", "run", "out", cwd=tmp_path).stdout


def test_an_unfinished_store_does_not_go_on_with_other_padding(tmp_path):
    packed = lambda value: Dataset.range(600).batch(1).pack(1, padding_values=value)
    packed(0).save(tmp_path, workers=0)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(FileExistsError, match="the arguments or the data of pack"):
        packed(-100).save(tmp_path, workers=0)


def unfinished(dataset, folder):
    dataset.save(folder, workers=0)
    for path in [folder / "manifest.json", *sorted(folder.glob("*.arrow"))[1:]]:
        path.unlink()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("function", r"the function of map\(<lambda>\)"),
        ("value", r"the function of map\(<lambda>\)"),
        ("file", "a file of from_text"),
    ],
)
def test_a_change_is_named_and_may_be_waived(change, words, tmp_path):
    text, folder, suffix = tmp_path / "a.txt", tmp_path / "store", [""]
    text.write_text("a\n" * 6000)
    (later := tmp_path / "b.txt").write_text("a\n")
    build = lambda: Dataset.from_text([text, later]).map(lambda line: line + suffix[0])
    unfinished(dataset := build(), folder)
    if change == "function":
        dataset = Dataset.from_text([text, later]).map(lambda line: line.upper())
    elif change == "value":
        suffix[0] = "!"
    else:
        text.write_text("b\n" * 6000)
        with pytest.raises(FileExistsError, match=r"something else.*other content"):
            build().save(folder, workers=0, on_change="continue")
        text.write_text("a\n" * 6000), later.write_text("b\n")
        dataset = build()
    with pytest.raises(FileExistsError, match=f'{words}.*on_change="continue"'):
        dataset.save(folder, workers=0)
    dataset.save(folder, workers=0, on_change="continue")
    assert list(Dataset.load(folder)) == ["a"] * 256 + list(dataset)[256:]


def test_what_cannot_be_hashed_is_saved_but_goes_on_only_when_told_to(tmp_path):
    with open(__file__) as file:
        unfinished(dataset := Dataset.range(600).map(lambda n: file and n), tmp_path)
        with pytest.raises(FileExistsError, match="TextIOWrapper, which cannot be hashed"):
            dataset.save(tmp_path, workers=0)
        dataset.save(tmp_path, workers=0, on_change="continue")
    assert list(Dataset.load(tmp_path)) == list(range(600))


def test_the_command_goes_on_after_an_edit_only_when_told_to(tmp_path):
    script(tmp_path, JOB, "job.py")
    command = ["-m", "mploader", "save", "job.py:dataset", "out", "--workers", "0"]
    (tmp_path / "KILL").touch()
    python(*command, cwd=tmp_path, check=False)
    (tmp_path / "KILL").unlink()
    script(tmp_path, JOB.replace("900", "901"), "job.py")
    assert "map(make)" in python(*command, cwd=tmp_path, check=False).stderr
    assert "Saved 1,500" in python(*command, "--on-change", "continue", cwd=tmp_path).stdout


def test_refusals(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"other files, such as notes\.txt"):
        rows(3).save(tmp_path)
    with pytest.raises(Error, match="cannot write"):
        rows(3).save(tmp_path / "notes.txt")
    with pytest.raises(ValueError, match="endless"):
        rows(3).repeat().save(tmp_path / "a")
    with pytest.raises(ValueError, match="compression"):
        rows(3).save(tmp_path / "a", compression="gzip")
    with pytest.raises(SourceError, match="there is no store"):
        Dataset.load(tmp_path / "a")

    def saves_too(n):
        rows(3).save(tmp_path / "b", workers=0)

    with pytest.raises(Error, match="another process is saving"):
        Dataset.range(1).map(saves_too).save(tmp_path / "b", workers=0)


def test_an_empty_store(tmp_path):
    Dataset.range(0).save(tmp_path, workers=0)
    assert len(store := Dataset.load(tmp_path)) == 0 and not list(store.shuffle())


@pytest.fixture
def store(tmp_path):
    rows(700).save(tmp_path / "store", workers=0)
    return tmp_path / "store"


def test_no_damaged_byte_gives_a_wrong_element(store):
    expected = exact(list(Dataset.load(store)))
    for path in [store / "manifest.json", store / "part-000001.arrow"]:
        sound, noticed = path.read_bytes(), 0
        size = len(sound)
        for place in {*range(0, size, size // 15), *range(max(0, size - 1500), size, 37)}:
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x11]) + sound[place + 1 :])
            try:
                assert exact(list(Dataset.load(store))) == expected
            except SourceError as error:
                noticed += path.name in str(error)
        assert noticed >= 15
        path.write_bytes(sound)


def test_only_the_rows_of_a_damaged_batch_are_skipped(store):
    with open(store / "part-000001.arrow", "r+b") as file:
        file.seek(200_000)
        file.write(b"wrong")
    dataset = Dataset.load(store).shuffle().ignore_errors().map(lambda row: row["n"])
    assert 640 < len(kept := list(dataset)) < 700 and read(dataset, 2) == kept


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda s: (s / "part-000001.arrow").unlink(), "is missing"),
        (lambda s: os.truncate(s / "part-000002.arrow", 99), "99 bytes long"),
        (lambda s: (s / "manifest.json").write_text("[1]"), "damaged"),
        (lambda s: (s / "manifest.json").write_text(json.dumps({"format": 9})), "newer format 9"),
    ],
)
def test_a_harmed_store_does_not_load(store, harm, words):
    harm(store)
    with pytest.raises(SourceError, match=words):
        Dataset.load(store)


def test_states_follow_a_store_that_moves_and_refuse_another(store, tmp_path):
    order = lambda path: Dataset.load(path).shuffle_blocks().map(lambda row: row["n"])
    loader = Loader(order(store), 0)
    first, state = list(islice(loader, 100)), loader.state_dict()
    loader = Loader(order(shutil.move(store, tmp_path / "moved")), 0)
    loader.load_state_dict(state)
    assert sorted(first + list(loader)) == list(range(700))
    rows(700).map(lambda row: row | {"n": 1}).save(store, workers=0)
    with pytest.raises(CheckpointError):
        Loader(order(store), 0).load_state_dict(state)


def test_a_store_is_read_over_http(store):
    with Server(store.parent) as server:
        remote = Dataset.load(f"{server.url}/store").shuffle()
        assert exact(read(remote, 1)) == exact(list(rows(700).shuffle()))


@pytest.mark.parametrize("renames", [False, True])
def test_a_remote_write_whose_answer_is_lost_is_repeated(renames, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    def losing_every_other_answer(method):
        calls = count()

        def call(*arguments):
            method(*arguments)
            if next(calls) % 2 == 0:
                raise ConnectionResetError

        return call

    def rename(fs, old, new):
        fs.store[new] = fs.store.pop(old)

    name, method = ("mv", rename) if renames else ("pipe_file", MemoryFileSystem.pipe_file)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, name, losing_every_other_answer(method), raising=False)
    monkeypatch.setattr("mploader.io.remote.retries.FIRST_WAIT_SECONDS", 0.001)
    rows(300).save("memory://[v1]", workers=0)
    assert exact(list(Dataset.load("memory://[v1]"))) == exact(list(rows(300)))
    assert not any("unfinished" in path for path in MemoryFileSystem.store)


def test_saving_and_caching_on_s3(monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": url}
        s3fs.S3FileSystem(**options).mkdir("bucket")
        rows(600).save("s3://bucket/a [b]/store", workers=0, storage_options=options)
        remote = Dataset.load("s3://bucket/a [b]/store/", storage_options=options)
        assert exact(read(remote.shuffle(), 1)) == exact(list(rows(600).shuffle()))
        with pytest.raises(FileExistsError):
            rows(1).save("s3://bucket/a [b]/store", storage_options=options)
        for value in (1, 2):
            made = Dataset.range(3).map(lambda _, value=value: value)
            assert list(made.cache("s3://bucket/cache", storage_options=options)) == [value] * 3
    finally:
        server.stop()


def test_workers_encode_and_the_files_are_those_of_one_process(tmp_path, calls, monkeypatch):
    def noting(*arguments):
        calls(None)
        return encode(*arguments)

    @dataclass
    class Row:
        name: str | None
        ids: np.ndarray

    # With no function before the store, workers have nothing else to do.
    dataset = Dataset.from_source([Row(None if n % 7 else "é", np.arange(n)) for n in range(900)])
    for name, workers in [("here", 0), ("there", 2)]:
        dataset.save(tmp_path / name, workers=workers, compression="zstd")
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    assert {type(row) for row in Dataset.load(tmp_path / "there")} == {Row}

    monkeypatch.setattr(writer, "encode", noting)
    folder = Folder.at(tmp_path / "forked", None)
    save(dataset._node, folder, 2, Settings(start_method="fork"), None, "refuse")
    assert len(calls.values) > 4 and os.getpid() not in calls.pids


def test_a_worker_that_dies_while_it_encodes_changes_no_file(tmp_path, monkeypatch):
    def fatal_once(elements, compression, extra):
        if extra["first"] == 256 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return part_bytes(elements, compression, extra)

    rows().save(tmp_path / "whole", workers=0)
    monkeypatch.setattr(encoded_parts, "part_bytes", fatal_once)
    folder = Folder.at(tmp_path / "store", None)
    save(rows()._node, folder, 2, Settings(start_method="fork"), None, "refuse")
    assert (tmp_path / "died").exists()
    assert contents(tmp_path / "store") == contents(tmp_path / "whole")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_files_before_an_element_that_no_store_can_hold_are_kept(workers, tmp_path):
    dataset = Dataset.range(2000).map(lambda n: {"x": range(3) if n == 600 else n})
    with pytest.raises(TypeError, match=r"cannot store element\['x'\], a range"):
        dataset.save(tmp_path, workers=workers)
    assert len(stamps(tmp_path)) == 2


def test_a_field_of_several_types_brings_no_stray_memory_into_the_files(tmp_path):
    Dataset.range(2000).map(lambda n: {"x": "a" * 999 if n % 7 else 1.0}).save(tmp_path, workers=0)
    for path in tmp_path.glob("*.arrow"):
        file = pyarrow.ipc.open_file(path)
        last = file.get_batch(file.num_record_batches - 2)["x"]
        assert not any(last.buffers()[1].to_pybytes()[len(last) :])
