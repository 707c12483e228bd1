"""States of the loaders of `mploader.hf.prepare`, which Accelerate and the Trainer have stored.

Running this file as a script records the cases that have no entry yet, and changes no other.
"""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import data

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import mploader.hf
from compatibility.recording import EPOCH, SEED, output_folder, record_missing, recorded
from mploader import Dataset, Loader
from mploader.torch import DataLoader
from support import through_json
from support.accelerators import accelerator

FILE = "prepared.json"
STEP = 3


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(23))


CASES = {
    "indexed": lambda: Loader(Dataset.range(23).shuffle().batch(4), 0),
    "lanes": lambda: Loader(Dataset.range(25).filter(bool).shuffle(3).batch(4).lanes(2), 0),
    "map-style": lambda: DataLoader(range(23), 4, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 4),
}


@contextlib.contextmanager
def prepared(name, seed):
    with torch.random.fork_rng(devices=[]), accelerator() as own:
        torch.manual_seed(seed)
        yield mploader.hf.prepare(own, CASES[name]())


def record(name):
    """A state from inside an epoch, the rest of that epoch, and the next."""
    with prepared(name, SEED) as loader:
        loader.set_epoch(EPOCH)
        batches = iter(loader)
        for _ in range(STEP):
            next(batches)
        state = through_json(loader.state_dict())
        return {
            "epochs": [[b.tolist() for b in each] for each in (batches, loader)],
            "state": state,
        }


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_state_resumes(name):
    entry = recorded(FILE)[name]
    with prepared(name, SEED + 1) as loader:
        loader.load_state_dict(through_json(entry["state"]))
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == entry["epochs"]


def test_no_entry_has_lost_its_case():
    assert recorded(FILE).keys() == CASES.keys()


if __name__ == "__main__":
    record_missing(output_folder(__doc__) / FILE, CASES, record)
