"""The user's objects, as workers see them: their types, their files and their locks."""

import json
import mmap
import multiprocessing
import os
import pickle
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch

from mploader import Dataset, Error, Loader
from mploader.runtime.worker_program import Program
from mploader.torch import DataLoader
from mploader_workers import system
from mploader_workers.serialization.job import pickle_job
from support import exact, read


class UsesEverything:
    def __init__(self, context, manager):
        self.items = manager.list(range(300))
        self.queue, self.lock = context.Queue(), context.Lock()
        self.count, self.table = context.Value("i", 0), context.Array("i", 300)
        self.ours, self.theirs = context.Pipe(duplex=False)
        self.tensor = torch.zeros(300).share_memory_()
        self.memory = shared_memory.SharedMemory(create=True, size=300)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        with self.count.get_lock():
            self.count.value += 1
        with self.lock:
            self.theirs.send_bytes(b"x")
        self.table[index] = self.tensor[index] = self.memory.buf[index] = 1
        self.queue.put(index)
        process = multiprocessing.current_process()
        assert process.name != "MainProcess" and multiprocessing.parent_process().is_alive()
        return self.items[index]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_works_in_torchs_workers_works_in_ours(method):
    context = multiprocessing.get_context(method)
    with multiprocessing.get_context("spawn").Manager() as manager:
        data = UsesEverything(context, manager)
        data.queue.put(data.items[0])  # The parent has a connection and a feeder thread of its own.
        loader = DataLoader(data, batch_size=10, num_workers=2, multiprocessing_context=context)
        assert torch.cat(list(loader)).tolist() == list(range(300))
        assert sorted(data.queue.get(timeout=20) for _ in range(301)) == [0, *range(300)]
        assert (
            data.count.value == sum(data.table) == data.tensor.sum() == sum(data.memory.buf) == 300
        )
        assert data.ours.recv_bytes() == b"x"
        data.memory.unlink()


def test_a_loader_takes_a_managers_objects_and_explains_a_lock_that_it_cannot():
    with multiprocessing.get_context("spawn").Manager() as manager:
        assert read(Dataset.from_source(manager.list(range(500))), 2) == list(range(500))
    lock = multiprocessing.get_context("fork").Lock()
    with pytest.raises(Error, match="spawn"):
        read(Dataset.range(2).map(lambda x: lock and x), 1)


def test_a_long_list_of_the_users_stays_a_list_and_one_of_ours_is_packed():
    names = [f"é{i}\udcff" for i in range(100_000)]
    uses = lambda _: (type(names), json.dumps(names)[:30])
    assert read(Dataset.range(1).map(uses), 1) == [uses(0)]
    for dataset in [Dataset.from_source(names), Dataset.from_tensor_slices({"a": names})]:
        assert len(pickle_job(dataset._node, Program.reduce).buffers[0]) < 2000
        assert exact(read(dataset.shuffle(), 1, 50)) == exact(read(dataset.shuffle(), 0, 50))
        assert pickle.loads(pickle.dumps(dataset))[-1] == dataset[-1]


VIEWS = {
    "windows": lambda m: np.lib.stride_tricks.sliding_window_view(m, 129)[::128],
    "frombuffer": lambda m: np.frombuffer(m, np.uint8, offset=6).reshape(-1, 2),
    "backwards": lambda m: m.reshape(-1, 64)[::-1, ::2],
    "memoryview": lambda m: np.asarray(memoryview(m))[5:],
    "torch": lambda m: torch.from_numpy(m).reshape(-1, 8),
    "mmap": lambda m: np.frombuffer(
        mmap.mmap(os.open(m.filename, os.O_RDONLY), 0, prot=mmap.PROT_READ), np.uint16
    ),
}


@pytest.mark.parametrize(
    ("view", "listed"),
    [*((view, True) for view in VIEWS), ("windows", False), ("frombuffer", False)],
)
def test_any_view_of_a_memory_map_goes_by_path(view, listed, tmp_path, monkeypatch):
    if not listed:
        monkeypatch.setattr(system, "file_mappings", list)
    np.arange(1 << 20).astype(np.uint16).tofile(tmp_path / "tokens")
    dataset = Dataset.from_tensor_slices(
        VIEWS[view](np.memmap(tmp_path / "tokens", np.uint16, "r+", 4096 + 128))
    )
    assert sum(map(len, pickle_job(dataset._node, Program.reduce).buffers)) < 2000
    assert exact(read(dataset.shuffle(), 1, 50)) == exact(read(dataset.shuffle(), 0, 50))


def test_a_map_that_its_file_no_longer_shows_is_copied(tmp_path):
    for name in ("private", "replaced", "new"):
        np.full(1 << 16, name == "new", np.uint8).tofile(tmp_path / name)
    private, replaced = np.memmap(tmp_path / "private", mode="c"), np.memmap(tmp_path / "replaced")
    private[:] = 7
    os.replace(tmp_path / "new", tmp_path / "replaced")
    assert read(Dataset.from_tensor_slices((private, replaced)), 1, 1) == [(7, 0)]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n0::/\n",
            "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
            "sys/fs/cgroup/cpu,cpuacct/slurm/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
        },
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/step/cpu.max": "50000 100000",
        },
    ],
)
def test_limits_are_found_at_any_level_of_either_kind_of_cgroup(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    real = system.Path
    monkeypatch.setattr(
        system, "Path", lambda p: tmp_path / p[1:] if p.startswith("/") else real(p)
    )
    assert (system.memory_limit(), system.usable_cores()) == (1000, 0.5)


def test_a_worker_that_is_let_go_delivers_what_it_has_queued():
    queue = multiprocessing.get_context("fork").Queue()
    dataset = Dataset.range(40).sleep(5000).map(lambda x: queue.put(int(x)) or x)
    with Loader(dataset.cache(), 3, start_method="fork") as loader:
        assert len(loader.worker_pids) == 3 and len(list(loader)) == 40
        loader.resize(1)
        assert len(loader.worker_pids) == 1
    assert {queue.get(timeout=20) for _ in range(40)} == set(range(40))
