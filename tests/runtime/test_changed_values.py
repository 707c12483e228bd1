"""What the program changes between epochs reaches the workers, and nothing else restarts them."""

import logging
import multiprocessing
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mploader import Dataset, Loader
from support import eventually, script


class Sized:
    def __init__(self, size=1):
        self.size = size

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.size


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_each_kind_of_change_arrives_and_an_early_epoch_is_thrown_away(method, calls):
    number, settings, table, source = 0, {"size": [0]}, np.zeros(9, int), Sized(0)
    holder = Sized(np.zeros(1 << 18, int))

    def total(size):
        return calls(int(size + number + settings["size"][0] + table[4] + holder.size[9]))

    with Loader(Dataset.from_source(source).map(total), 1, start_method=method) as loader:
        assert list(loader) == [0] * 4
        eventually(lambda: len(calls.values) > 4)
        number = 1
        assert list(loader) == [1] * 4
        settings["size"][0] = 1
        assert list(loader) == [2] * 4
        table[4] = 1
        assert list(loader) == [3] * 4
        source.size = 1
        assert list(loader) == [4] * 4
        holder.size = holder.size + 1
        assert list(loader) == [5] * 4


MODULE = """
    import threading
    SIZE, LARGE, LOCK, _MISSING = 1, [0] * 100_000, threading.Lock(), object()
    _is_open = False

    class Crop:
        margin = 0

    def size(n, other=_MISSING):
        global _is_open
        was_open, _is_open = _is_open, True
        with LOCK:
            return SIZE + Crop.margin + LARGE[9], other is _MISSING, was_open
"""


def test_variables_of_imported_modules_and_classes_arrive(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(script(tmp_path, MODULE, "curriculum.py").parent)
    import curriculum

    del sys.modules["curriculum"]
    monkeypatch.setitem(sys.modules, "curriculum", curriculum)
    curriculum.SIZE = 2
    curriculum.size(0)
    with Loader(Dataset.range(1).map(curriculum.size), 1) as loader:
        assert list(loader) == [(2, True, False)]
        curriculum.SIZE, curriculum.Crop.margin, curriculum.LARGE = 3, 10, [100] * 100_000
        assert list(loader) == [(113, True, False)]


def test_workers_stay_while_nothing_that_they_use_changes(tmp_path):
    import torch  # Not above, or each new worker of the other tests would import it.

    trainer, counter = Sized(), multiprocessing.get_context("fork").Value("i", 0)
    held = [
        *(Path(tmp_path), logging.getLogger("a"), threading.Lock(), counter, np.zeros(1 << 18)),
        *(weakref.proxy(Sized()), torch.nn.LazyLinear(2)),
        *(torch.zeros(1).share_memory_(), [Sized() for _ in range(999)], set(range(99_999))),
        partial(max, np.ma.zeros(1 << 18), bytearray(1 << 21), torch.nn.Linear(999, 999)),
    ]
    dataset = Dataset.from_source(list(range(99_999))).take(3).map(lambda n: held and trainer.size)
    with Loader(dataset, 1, start_method="fork") as loader:
        held.append(loader)
        pids = loader.worker_pids
        for trainer.step in range(3):
            counter.value += 1
            held[7] += 1
            str(held[0]), held[1].info("")
            assert list(loader) == [1] * 3 and loader.worker_pids == pids


@pytest.mark.parametrize("persistent", [False, True])
def test_the_drop_in_sees_a_change_where_torch_does(persistent):
    import torch

    from mploader.torch import DataLoader

    def sizes(kind):
        loader = kind(source := Sized(), num_workers=1, persistent_workers=persistent)
        return [[int(size) for size in loader] for source.size in (1, 2)]

    assert sizes(DataLoader) == sizes(torch.utils.data.DataLoader)
