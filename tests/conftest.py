import fcntl
import gc
import os
import random
import signal

import psutil
import pytest

from mploader.checkpoint.old.split import resumed_splits
from mploader.graph.measuring.chunk_sizing import ChunkSizer
from support import Calls, eventually

# A shell starts background jobs with Ctrl-C ignored, and the scripts under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_split_is_resumed():
    resumed_splits.clear()


def is_template(process):
    try:
        return "mploader_workers" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # It has just ended, or is a zombie.
        return False


@pytest.fixture(autouse=True)
def no_process_is_left(monkeypatch):
    monkeypatch.delenv("MPLOADER_WORKERS", raising=False)

    def templates():
        return list(filter(is_template, psutil.Process().children()))

    before = templates()
    yield
    if templates() != before:
        gc.collect()
        eventually(lambda: set(templates()) <= set(before), 5)


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same folder in every test process of this run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def data(shared_folder):
    """A folder with every file of `samples`. Test processes share it, since it is slow to write."""
    from support import samples

    folder = shared_folder / "samples"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            samples.write_all(folder)
    return folder


@pytest.fixture
def erratic_sizes(monkeypatch):
    """Splits and chunks of random sizes. Forked workers inherit this."""
    sizes = random.Random(0)

    def record(self, *_):
        self.size = sizes.choice([1, 1, 2, 3, 5, 8, 40])

    monkeypatch.setattr(ChunkSizer, "record", record)
