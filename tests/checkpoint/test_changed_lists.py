"""Data in memory that differs between two runs, and data that only seems to."""

import dataclasses
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from mploader import CheckpointError, Dataset, Error, Loader
from mploader.checkpoint.fingerprint import content_hashes_of
from mploader.distributed import rank_pipeline
from mploader.sources.memory.hashes import memory_hash
from mploader.sources.memory.packed_text import PackedText
from support import through_json

NUMBERS = list(range(40))
SWAPPED = [*range(20), 21, 20, *range(22, 40)]


@dataclasses.dataclass
class Sample:
    path: str


class Files:
    def __init__(self, paths):
        self.paths, self.cache, self.lock = paths, [None] * len(paths), threading.Lock()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.cache[index] = index
        return self.paths[index]


def paths(numbers, root="/data"):
    return [f"{root}/{n % 3}/{n}.jpg" for n in numbers]


SOURCES = {
    "paths": lambda ns, root: Dataset.from_source(paths(ns, root)),
    "Path": lambda ns, root: Dataset.from_source([*map(Path, paths(ns, root))]),
    "pairs": lambda ns, root: Dataset.from_source([(p, "cat") for p in paths(ns, root)]),
    "dicts": lambda ns, root: Dataset.from_source([{"a": p, "b": id} for p in paths(ns, root)]),
    "dataclasses": lambda ns, root: Dataset.from_source([*map(Sample, paths(ns, root))]),
    "an object": lambda ns, root: Dataset.from_source(Files(paths(ns, root))),
    "text array": lambda ns, root: Dataset.from_tensor_slices(np.array(paths(ns, root))),
    "pandas": lambda ns, root: Dataset.from_tensor_slices(pd.DataFrame({"a": paths(ns, root)})),
    "signed": lambda ns, root: Dataset.from_source([f"https://h/{n}?sig={root}" for n in ns]),
    "arrow": lambda ns, _: Dataset.from_tensor_slices(pa.table({"a": ns})),
    "ragged": lambda ns, _: Dataset.from_source([[n] * (1 + n // 2) for n in ns]),
    "mixed": lambda ns, _: Dataset.from_source([n << 70 if n % 2 else None for n in ns]),
    "arrays": lambda ns, _: Dataset.from_source([np.full(3, n / 2) for n in ns]),
    "sparse": lambda ns, _: Dataset.from_tensor_slices(scipy.sparse.coo_array([[n] for n in ns])),
    "from_tensors": lambda ns, _: Dataset.from_tensors({"a": ns}).unbatch(),
    "inner": lambda ns, root: Dataset.range(1).flat_map(lambda _: SOURCES["paths"](ns, root)),
    "lanes": lambda ns, root: SOURCES["paths"](ns, root).filter(bool).lanes(2),
    "choices": lambda ns, _: Dataset.choose_from_datasets(
        [Dataset.range(20)] * 2, Dataset.from_tensor_slices([n % 2 for n in ns])
    ),
}


def state_of(dataset):
    with Loader(dataset, 0) as loader:
        next(iter(loader))
        return through_json(loader.state_dict())


def count_after(dataset, state):
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        return sum(1 for _ in loader)


@pytest.mark.parametrize("build", SOURCES.values(), ids=SOURCES)
def test_another_order_is_refused_and_another_root_is_not(build):
    state = state_of(build(NUMBERS, "/data"))
    assert count_after(build(NUMBERS, "/mnt/copy"), state) == 39
    with pytest.raises(CheckpointError, match="in another order"):
        count_after(build(SWAPPED, "/data"), state)


def test_what_the_program_does_to_its_data_as_it_runs_is_no_change():
    def build():
        rows = [{"n": n, "seen": 0} for n in NUMBERS]
        return Dataset.from_source(rows).map(lambda row: rows[row["n"]].update(seen=1))

    assert count_after(build(), state_of(build())) == 39


def test_hashing_calls_nothing_and_goes_by_values_alone():
    files = Files(paths(NUMBERS))
    Loader(Dataset.from_source(files), 0).state_dict()
    assert files.cache == [None] * 40
    (cycle := []).append(cycle)
    array = np.arange(12.0).reshape(3, 4)
    data = {"text": ["a/b", "a/\udcff"], "rest": (1, 2.5, b"x", None, cycle), "array": array}
    assert memory_hash(data, "") == "156aa723"  # Stored states hold such values.
    same = dict(reversed(data.items())) | {"array": np.asfortranarray(array).astype(">f8")}
    assert memory_hash(same | {"text": PackedText(data["text"])}, "") == memory_hash(data, "")


def test_huge_data_is_sampled():
    huge = np.broadcast_to(np.arange(1 << 16), (1 << 20, 1 << 20, 1 << 16))
    assert memory_hash(huge, "") != memory_hash(huge[..., ::-1], "")
    assert memory_hash(range(10**12), "") != memory_hash(range(1, 10**12 + 1), "")


def test_ranks_whose_lists_differ_in_order_are_refused(monkeypatch):
    class Group:
        rank, size, members, first_said = 1, 2, [0, 1], {}.setdefault

    def check(numbers, root):
        monkeypatch.setattr(rank_pipeline, "_compared", set())
        node = SOURCES["paths"](numbers, root)._node
        rank_pipeline.check_same_order(Group, node, 0, content_hashes_of(node))

    check(NUMBERS, "/data")
    check(NUMBERS, "/local/disk")
    with pytest.raises(Error, match=r"rank 1 has other data.*os\.listdir"):
        check(SWAPPED, "/data")


@pytest.mark.parametrize("kind", ["paths", "tensors", "subset"])
def test_the_drop_in_refuses_a_reordered_dataset(kind):
    torch = pytest.importorskip("torch")
    from mploader.torch import DataLoader

    def loader(numbers):
        data = torch.utils.data
        datasets = {
            "paths": Files(paths(numbers)),
            "tensors": data.ConcatDataset([data.TensorDataset(torch.tensor(numbers))]),
            "subset": data.Subset(range(99), numbers),
        }
        return DataLoader(datasets[kind], batch_size=4)

    saver, same, other = map(loader, [NUMBERS, NUMBERS, SWAPPED])
    next(iter(saver))
    for each in (same, other):
        each.load_state_dict(through_json(saver.state_dict()))
    assert len(list(same)) == 9
    with pytest.raises(CheckpointError, match="dataset has other elements"):
        iter(other)
