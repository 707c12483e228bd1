"""States of the loaders of `mploader.hf.prepare`, which Accelerate and the Trainer have stored.

Running this file as a script records the cases that have no entry yet, and changes no other.
"""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.recording import EPOCH, SEED, output_folder, record_missing, recorded
from compatibility.torch_cases import PREPARED, STEP, prepared
from support import through_json

FILE = "prepared.json"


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


@pytest.mark.parametrize("name", PREPARED)
def test_a_recorded_state_resumes(name):
    entry = recorded(FILE)[name]
    with prepared(name, SEED + 1) as loader:
        loader.load_state_dict(through_json(entry["state"]))
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == entry["epochs"]


def test_no_entry_has_lost_its_case():
    assert recorded(FILE).keys() == PREPARED.keys()


if __name__ == "__main__":
    record_missing(output_folder(__doc__) / FILE, PREPARED, record)
