"""Epochs, threads, the life cycle, and the places that users write pipelines in."""

import gc
import os
import threading

import numpy as np
import pytest

import mploader
from mploader import Dataset, Loader
from support import Calls, eventually, exact, is_running, plain, python, read, script


def mixed():
    noisy = Dataset.range(300).shuffle().random_map(lambda x, rng: rng.random(3) + x)
    runs = Dataset.range(200).filter(lambda x: x % 3).flat_map(lambda x: Dataset.range(x % 4))
    pairs = Dataset.zip(noisy, runs.shuffle(20))
    others = Dataset.zip(noisy.repeat(), Dataset.range(10**9))
    return Dataset.choose_from_datasets([pairs, others], Dataset.range(2).repeat()).batch(7)


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
def test_same_bytes_at_any_worker_count(workers):
    assert exact(read(mixed(), workers)) == exact(list(mixed()))


def test_workers_persist_and_the_next_epoch_starts_early(calls):
    with Loader(Dataset.range(20).shuffle().map(calls), 2) as loader:
        first, pids = list(loader), loader.worker_pids
        eventually(lambda: len(calls.values) > 20)
        assert sum(worker.elements for worker in loader.stats().workers) == 20
        second = list(loader)
        assert (loader.worker_pids, loader.epoch) == (pids, 2)
        loader.set_epoch(0)
        assert list(loader) == first != second


def test_a_new_iterator_ends_the_last():
    with Loader(Dataset.range(10**6).map(int), 2) as loader:
        old = iter(loader)
        assert next(old) == 0
        new = iter(loader)
        assert (list(old), next(new)) == ([], 0)
    with pytest.raises(mploader.Error, match="closed"):
        next(new)
    with pytest.raises(mploader.Error, match="closed"):
        iter(loader)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_threads_share_an_iterator(workers):
    dataset = Dataset.range(4000).flat_map(lambda x: [3 * x, 3 * x + 1, 3 * x + 2])
    elements = iter(dataset if workers is None else Loader(dataset, workers))
    shares = [[] for _ in range(6)]
    threads = [threading.Thread(target=share.extend, args=[elements]) for share in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(share == sorted(share) for share in shares)
    assert sorted(x for share in shares for x in share) == list(range(12_000))


def test_dropping_the_loader_ends_its_workers_but_an_iterator_keeps_it():
    loader = Loader(Dataset.range(10**6).map(int), 2)
    elements, pids = iter(loader), loader.worker_pids
    del loader
    gc.collect()
    assert [next(elements) for _ in range(9000)] == list(range(9000))
    del elements
    assert not any(map(is_running, pids))


def test_resizing_in_the_middle_of_an_epoch_changes_nothing():
    got = []
    with Loader(mixed(), 1) as loader:
        for step, batch in enumerate(loader):
            got.append(batch)
            if step % 8 == 0:
                count = [4, 2, 0, 3, 1, 0, 0, 2][step // 8]
                loader.resize(count)
                assert len(loader.worker_pids) == loader.workers == count
    assert exact(got) == exact(list(mixed()))


PIPELINES = {
    "after interleave and a buffer": lambda read, decode: (
        Dataset.range(16).interleave(lambda x: map(read, range(9))).shuffle(50).map(decode).batch(8)
    ),
    "after filter and batch": lambda read, decode: (
        Dataset.range(200).filter(read).batch(2).map(decode)
    ),
    "after a generator": lambda read, decode: Dataset.from_generator(
        lambda: map(read, range(99))
    ).map(decode),
    "after one input file": lambda read, decode: (
        Dataset.range(1).flat_map(lambda x: map(read, range(99))).map(decode)
    ),
    "after unbatch": lambda read, decode: (
        Dataset.range(1).map(lambda x: read(np.arange(99))).unbatch().map(decode)
    ),
    "after scan": lambda read, decode: (
        Dataset.range(99).scan(0, lambda s, x: (s, read(x))).map(decode)
    ),
    "as collate": lambda read, decode: (
        Dataset.range(200).take_while(lambda x: read(x) + 1).batch(2, collate=decode)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_functions_run_on_all_workers_wherever_they_stand(name, tmp_path):
    reader, decoder = Calls(tmp_path / "read"), Calls(tmp_path / "decode")
    with Loader(PIPELINES[name](reader, lambda x: decoder(x)).sleep(10_000), 3) as loader:
        pids = set(loader.worker_pids)
        list(loader)
    assert reader.pids and reader.pids <= pids
    assert decoder.pids == pids


def test_one_huge_expansion_among_many_is_shared_out(calls):
    sizes = Dataset.range(20).map(lambda x: 400 if x == 0 else 1)
    dataset = sizes.flat_map(lambda n: [int(n)] * n).map(lambda n: n > 1 and calls(n)).sleep(5000)
    assert read(dataset, 3) == [400] * 400 + [False] * 19
    assert len(calls.pids) == 3


def test_a_split_that_turns_out_slow_is_cut_again(calls):
    dataset = Dataset.range(20_200).filter(lambda x: x >= 20_000).map(calls).sleep(10_000)
    assert read(dataset, 3) == list(range(20_000, 20_200))
    assert len(calls.pids) == 3


def test_what_a_predicate_changes_stays_changed():
    dataset = Dataset.from_generator(lambda: ({"a": i} for i in range(99))).filter(
        lambda row: row.setdefault("n", 1)
    )
    assert read(dataset, 2) == list(dataset) == [{"a": i, "n": 1} for i in range(99)]


def test_interleaving_many_inputs_larger_than_the_budget():
    dataset = Dataset.range(16).interleave(
        lambda x: (np.full(1 << 18, x, np.uint8) for _ in range(8)), 16
    )
    with Loader(dataset, 2, memory="1MiB") as loader:
        assert [int(row[0]) for row in loader] == list(range(16)) * 8


@pytest.mark.parametrize("op", ["flat_map", "interleave"])
def test_endless_inner_datasets_then_take(op):
    dataset = getattr(Dataset.range(30), op)(lambda x: Dataset.from_tensors(x).repeat()).take(20)
    with Loader(dataset, 2) as loader:
        assert list(loader) == list(loader) == list(dataset)


def test_the_environment_sets_the_default_count(monkeypatch):
    monkeypatch.setenv("MPLOADER_WORKERS", "3")
    assert (Loader(mixed()).workers, Loader(mixed(), 1).workers) == (3, 1)
    monkeypatch.setenv("MPLOADER_WORKERS", "many")
    with pytest.raises(ValueError, match="MPLOADER_WORKERS"):
        Loader(mixed())


@pytest.mark.parametrize(
    "options",
    [{"workers": -1}, {"workers": 1.5}, {"workers": 10**6}, {"memory": "lots"}, {"memory": 0},
     {"timeout": 0}, {"start_method": "spawn"}, {"seed": "1"}, {"worker_init": 3}],
)  # fmt: skip
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Loader(Dataset.range(1), **options)


def test_workers_have_one_thread_and_no_gpu():
    names = ["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]
    assert read(Dataset.from_source(names).map(lambda name: os.environ[name]), 1) == ["1", ""]


def test_memory_maps_go_by_path(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(60_000).reshape(-1, 3))
    view = np.load(tmp_path / "a.npy", mmap_mode="r")[100::2, 1:]
    assert plain(read(Dataset.from_tensor_slices(view).batch(999), 2)) == plain(
        np.split(view, range(999, len(view), 999))
    )
    assert read(Dataset.range(1).map(lambda _: view.base.filename), 1) == [str(tmp_path / "a.npy")]


def test_a_worker_imports_neither_the_planner_nor_ops_that_it_does_not_run(tmp_path):
    """Each would add to the time to the first batch, and to every worker's memory."""
    source = """
        import sys
        from mploader import Dataset, Loader

        for rows in Dataset.range(1), Dataset.range(2).filter(bool):
            with Loader(rows.map(lambda _: " ".join(sys.modules)).batch(1), 1) as loader:
                print(*next(iter(loader)))
    """
    imported = set(python(script(tmp_path, source)).stdout.split())
    assert {"mploader.runtime.worker_program", "mploader.plan.nodes.blank"} <= imported
    assert not imported & {"mploader.plan.skipping", "mploader.ops.zip", "mploader.io.files"}


def test_a_script_with_no_main_guard_and_a_module_called_workers(tmp_path):
    script(tmp_path, "def triple(x):\n    return 3 * x", "workers.py")
    source = """
        import dataclasses, sys
        import workers
        from mploader import Dataset, Loader
        heavy = {"torch", "jax", "scipy", "click", "rich", "pyarrow", "fsspec"} & set(sys.modules)
        offset = 1

        @dataclasses.dataclass
        class Row:
            value: int

            def shifted(self):
                return self.value + offset

        print("top", heavy)
        loader = Loader(Dataset.range(99).map(lambda x: Row(workers.triple(int(x)))), 2)
        for row in loader:
            offset = 100
            if row.value:
                break
        print(type(row) is Row, row.shifted(), *loader.worker_pids)
    """
    result = python(script(tmp_path, source), cwd="/")
    top, last = result.stdout.splitlines()
    assert (top, last.split()[:2], result.stderr) == ("top set()", ["True", "103"], "")
    assert not any(is_running(int(pid)) for pid in last.split()[2:])


def test_cached_functions_of_the_main_script(tmp_path):
    source = """
        import functools
        from mploader import Dataset, Loader
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        print(*Loader(Dataset.from_source([50]).map(fibonacci), 1))
    """
    assert python(script(tmp_path, source)).stdout == "12586269025\n"


def test_an_interactive_session():
    lines = ["from mploader import *", "def f(x):", "    return k * int(x)", "", "k = 2"]
    source = "\n".join([*lines, "list(Loader(Dataset.range(3).map(f), 2))", ""])
    assert "[0, 2, 4]" in python("-i", input=source).stdout
