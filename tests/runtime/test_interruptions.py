"""Ctrl-C at the start, `close()` from another thread, and timeouts that are no element's fault."""

import os
import signal
import threading
import time
from itertools import islice

import psutil
import pytest

from mploader import Dataset, Error, Loader
from mploader.io.files import LocalFile
from mploader.sources.records import stream
from support import eventually
from support.shards import number, source, write_shard


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("thread", ["mploader", "mploader listener"])
def test_ctrl_c_as_a_thread_starts_leaves_nothing(thread, method, monkeypatch):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    start = threading.Thread.start

    def start_and_interrupt(self):
        start(self)
        if self.name == thread:
            signal.raise_signal(signal.SIGINT)

    with Loader(Dataset.range(50).map(int), 2, start_method=method) as loader:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", start_and_interrupt)
            iter(loader)
        assert list(loader) == list(range(50))
    eventually(
        lambda: (
            set(threading.enumerate()) <= threads and set(psutil.Process().children()) <= children
        )
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "build",
    [
        lambda seen: Dataset.range(9).repeat().filter(lambda _: seen.touch()),
        lambda seen: Dataset.range(9).repeat().flat_map(lambda _: seen.touch() or []).batch(2),
        lambda seen: Dataset.range(9).repeat().interleave(lambda _: seen.touch() or []).shuffle(5),
    ],
)
def test_close_from_another_thread_ends_a_next(build, workers, tmp_path):
    with Loader(build(tmp_path / "seen"), workers) as loader:
        closer = threading.Thread(
            target=lambda: (eventually((tmp_path / "seen").exists), loader.close())
        )
        closer.start()
        with pytest.raises(Error, match="closed"):
            next(iter(loader))
        closer.join()


@pytest.mark.parametrize("suffix", ["tar", "tfrecord", "csv", "txt.gz", "txt"])
def test_our_own_way_through_a_slow_file_is_no_timeout(suffix, tmp_path, monkeypatch):
    path = write_shard(tmp_path / f"a.{suffix}", range(400), width=9000)
    monkeypatch.setattr(stream, "BLOCK_BYTES", os.path.getsize(path) * 19 // 20)
    # An inner dataset's len() makes a scan, inside a single call of the user's function.
    scan = Dataset.range(1).map(lambda _: source(suffix)(path).cardinality())
    dataset = source(suffix)(path).map(number).concatenate(scan)
    with Loader(dataset, 0) as loader:
        list(islice(loader, 375))
        state = loader.state_dict()
    read = LocalFile.readinto

    def slowly(self, buffer):
        count = read(self, buffer)
        time.sleep(count / 3e6)
        return count

    monkeypatch.setattr(LocalFile, "readinto", slowly)
    with Loader(dataset, 1, timeout=0.7, start_method="fork") as loader:
        loader.load_state_dict(state)
        assert list(loader)[:-1] == list(range(375, 400))
        assert loader.stats().restarts == 0
