"""Tight limits, unusual hosts, and long runs."""

import os
import subprocess
import sys
import textwrap
import threading
from itertools import islice

import numpy as np
import psutil
import pytest

from mploader import Dataset, Loader
from mploader_workers import system
from support import Calls, python, read, script

BIG_BATCHES = """
    import numpy as np
    from mploader import Dataset, Loader
    dataset = Dataset.range(640).map(lambda i: np.full((3, 224, 224), i, np.float32)).batch(64)
    print(sum(int(batch[-1].max()) for batch in Loader(dataset, 2)))
"""


def test_a_small_dev_shm(tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run(["sh", "-c", '"$@"', "-", *isolated, mount], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    command = [*isolated, f'{mount} && "$0" "$1"', sys.executable, script(tmp_path, BIG_BATCHES)]
    assert subprocess.check_output(command, text=True) == "3510\n"


def test_a_python_without_memfd_create(tmp_path):
    script(tmp_path, "import os\ndel os.memfd_create", "sitecustomize.py")
    path = script(
        tmp_path, BIG_BATCHES + "    import os\n    assert not hasattr(os, 'memfd_create')"
    )
    assert python(path, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout == "3510\n"


def test_keeping_ten_thousand_batches_with_few_descriptors(tmp_path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        import numpy as np
        from mploader import Dataset, Loader
        dataset = Dataset.range(20_000).map(lambda i: np.full(2048, i)).batch(2)
        kept = list(Loader(dataset, 40))
        print(len(kept), all(batch[1].min() == 2 * i + 1 for i, batch in enumerate(kept)))
        try:
            loader = Loader(dataset, 200)
            loader.worker_pids
            list(loader)
        except Exception as error:
            print(error)
    """
    kept, refusal = python(script(tmp_path, source)).stdout.splitlines()
    assert kept == "10000 True"
    assert "ulimit -n" in refusal


def test_one_element_larger_than_the_budget():
    dataset = Dataset.range(5).map(lambda i: np.full(80 << 20 if i == 2 else 9, i, np.uint8))
    got = read(dataset.shuffle(1).map(lambda row: row), 2, memory="1MiB")
    assert [(row.size, row.min(), row.max()) for row in got[2:4]] == [(80 << 20, 2, 2), (9, 3, 3)]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_started_from_a_thread_that_then_ends(method):
    with Loader(Dataset.range(300).sleep(2000), 2, start_method=method) as loader:
        box = []
        thread = threading.Thread(target=lambda: box.extend([iter(loader), loader.worker_pids]))
        thread.start()
        thread.join()
        assert list(box[0]) == list(range(300))
        assert loader.worker_pids == box[1]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_two_loaders_at_once(method):
    dataset = Dataset.range(500).map(lambda i: np.full(5000, i))
    first, second = (Loader(dataset, 2, start_method=method) for _ in range(2))
    with first, second:
        assert all(a[0] == b[-1] == i for i, (a, b) in enumerate(zip(first, second, strict=True)))
        first.close()
        assert len(list(second)) == 500


def test_after_the_user_forks(tmp_path):
    source = """
        import os, sys, warnings
        import numpy as np
        from mploader import Dataset, Loader
        warnings.simplefilter("ignore", DeprecationWarning)
        loader = Loader(Dataset.range(300).map(lambda i: np.full(1 << 17, i)), 2, memory="8MiB")
        elements = iter(loader)
        batch, pids = next(elements), loader.worker_pids
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            print(batch.max(), [int(row.max()) for row in elements] == list(range(1, 300)))
            sys.exit()
        del batch
        assert [int(row.max()) for row in elements] == list(range(1, 300))
        os.write(writing, b"!")
        os.waitpid(child, 0)
        print(len(list(loader)), loader.worker_pids == pids)
    """
    result = python(script(tmp_path, source))
    assert (result.stdout, result.stderr) == ("0 True\n300 True\n", "")


LOCK = threading.Lock()


def under_lock(x):
    with LOCK:
        return x


def test_while_the_parent_holds_a_lock():
    with LOCK:
        assert read(Dataset.range(3).map(under_lock), 2) == [0, 1, 2]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_worker_init_runs_once_in_each_worker(method, tmp_path):
    starts = Calls(tmp_path / "starts")
    with Loader(Dataset.range(9).map(int), 3, worker_init=starts, start_method=method) as loader:
        assert list(loader) == list(loader)
        assert set(loader.worker_pids) == starts.pids
    assert sorted(starts.values) == [0, 1, 2]


class Catalogue:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def two_sources(pair):
    return Dataset.zip(Dataset.from_source(pair[0]), Dataset.from_source(Catalogue(pair[1])))


@pytest.mark.parametrize("source", [Dataset.from_tensor_slices, two_sources])
def test_further_workers_share_a_large_source(source):
    paths = [f"/data/train/class_{i % 1000:04}/image_{i:09}.jpg" for i in range(1_000_000)]
    rows = np.ones((len(paths), 250), np.uint8)
    with Loader(source((paths, rows)).shuffle().batch(256), 1, memory="16MiB") as loader:
        elements, totals = iter(loader), []
        for workers in (1, 4):
            loader.resize(workers)
            for names, batch in islice(elements, 300 * workers):
                assert names[0].endswith(".jpg") and batch.all()
            template = psutil.Process(loader.worker_pids[0]).parent()
            totals.append(sum(p.memory_full_info().pss for p in template.children()))
    assert (totals[1] - totals[0]) / 3 < 30e6


@pytest.mark.parametrize("early_exit", [False, True])
def test_nothing_grows_over_two_hundred_epochs(early_exit):
    images = Dataset.range(24).shuffle().map(lambda i: np.full(1 << 15, i)).filter(np.any)
    me, readings = psutil.Process(), []
    with Loader(images.batch(2).map(np.negative), 2, memory="8MiB") as loader:
        for epoch in range(260):
            assert len(list(islice(loader, 2 if early_exit else None))) in (2, 12)
            if epoch in (59, 259):
                pids = loader.worker_pids
                family = [me, *map(psutil.Process, pids)]
                fds = sum(process.num_fds() for process in family)
                readings.append((pids, fds, sum(p.memory_info().rss for p in family)))
    (pids, fds, memory), (later_pids, later_fds, later_memory) = readings
    assert (later_pids, later_fds) == (pids, fds)
    assert later_memory - memory < 25e6


def test_cores_are_divided_between_ranks_once(monkeypatch):
    cores = len(os.sched_getaffinity(0))
    monkeypatch.setattr(system, "_cgroup_values", lambda *_: [["max", "100000"]])
    assert system.usable_cores(4) == cores / 4
    monkeypatch.setattr(system, "_cgroup_values", lambda *_: [["50000", "100000"]])
    assert (system.usable_cores(), system.usable_cores(2)) == (0.5, 0.25)
    bound_to_one_core = """
        import os
        from mploader_workers import system
        system._cgroup_values = lambda *_: []
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(system.usable_cores(len(os.sched_getaffinity(os.getppid()))))
    """
    assert python("-c", textwrap.dedent(bound_to_one_core)).stdout == "1.0\n"
