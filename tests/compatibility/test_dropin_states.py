"""Batches and states of `mploader.torch.DataLoader` that users have stored.

Running this file as a script records the cases that have no entry yet, and changes no other.
"""

import random
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import data

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.recording import EPOCH, SEED, output_folder, record_missing, recorded
from compatibility.torch_cases import STEP, Transformed, lists, start
from mploader.torch import DataLoader
from support import through_json

FILE = "dropin.json"


class Sharded(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(100 * worker.id, 100 * worker.id + 9 + 8 * worker.id))


def distributed(workers):
    sampler = data.DistributedSampler(range(45), num_replicas=2, rank=1, seed=5)
    return DataLoader(range(45), 4, sampler=sampler, num_workers=workers)


def own_generator(workers):
    generator = torch.Generator().manual_seed(int(torch.randint(999, ())))
    return DataLoader(range(23), 4, shuffle=True, generator=generator, num_workers=workers)


def weighted(workers):
    sampler = data.WeightedRandomSampler([1, 2, 3] * 7, 22)
    return DataLoader(
        range(21), batch_sampler=data.BatchSampler(sampler, 4, False), num_workers=workers
    )


class Shuffled(data.Sampler):
    def __len__(self):
        return 23

    def __iter__(self):
        # Not `random.shuffle`, whose order may change with the Python version.
        return iter(sorted(range(23), key=lambda _: random.random()))


CASES = {
    "global generator": lambda workers: DataLoader(range(23), 4, True, num_workers=workers),
    "own generator": own_generator,
    "random transform": lambda workers: DataLoader(Transformed(), 3, True, num_workers=workers),
    "distributed sampler": distributed,
    "in order, without the last": lambda workers: DataLoader(
        range(23), 4, num_workers=workers, drop_last=True
    ),
    "no batches": lambda workers: DataLoader(torch.arange(9), None, True, num_workers=workers),
    "weighted batch sampler": weighted,
    "sampler that uses random": lambda workers: DataLoader(
        range(23), 4, sampler=Shuffled(), num_workers=workers
    ),
    "persistent workers": lambda workers: DataLoader(
        Transformed(), 3, True, num_workers=workers, persistent_workers=workers > 0
    ),
    # Its order depends on the number of workers.
    "iterable": lambda _: DataLoader(Sharded(), 3, num_workers=2),
}
RUNS = [(name, workers) for name in CASES for workers in (0, 2) if workers or name != "iterable"]


@pytest.fixture(autouse=True)
def own_global_generators():
    before = random.getstate()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(before)


def seed_globals(seed):
    torch.manual_seed(seed)
    random.seed(seed)


def record(name, workers=0):
    """Two epochs, with a state from inside the first and one from between them."""
    seed_globals(SEED)
    loader = CASES[name](workers)
    batches = start(loader, EPOCH)
    first = lists(next(batches) for _ in range(STEP))
    states = {"inside": loader.state_dict()}
    first += lists(batches)
    states["between"] = loader.state_dict()
    return through_json({"epochs": [first, lists(start(loader, EPOCH + 1))], "states": states})


@pytest.mark.parametrize(("name", "workers"), RUNS)
def test_batches_and_the_form_of_states_are_as_recorded(name, workers):
    entry, today = recorded(FILE)[name], record(name, workers)
    assert today["epochs"] == entry["epochs"]
    for moment, state in entry["states"].items():
        assert today["states"][moment].keys() == state.keys()
        # These states have no fingerprint: it is the outline that a load compares.
        assert today["states"][moment]["outline"] == state["outline"]


@pytest.mark.parametrize("moment", ["inside", "between"])
@pytest.mark.parametrize(("name", "workers"), RUNS)
def test_a_recorded_state_resumes(name, workers, moment):
    entry = recorded(FILE)[name]
    seed_globals(SEED + 1)
    loader = CASES[name](workers)
    loader.load_state_dict(through_json(entry["states"][moment]))
    if moment == "inside":
        assert lists(loader) == entry["epochs"][0][STEP:]
    assert lists(start(loader, EPOCH + 1)) == entry["epochs"][1]


def test_no_entry_has_lost_its_case():
    assert recorded(FILE).keys() == CASES.keys()


if __name__ == "__main__":
    record_missing(output_folder(__doc__) / FILE, CASES, record)
