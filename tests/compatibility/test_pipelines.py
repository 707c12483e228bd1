"""Orders, draws and states that users have stored: of files, deep in an epoch, and on ranks.

Running this file as a script records the cases that have no entry yet, and changes no other.

An entry has a summary of the whole epoch, and some stops. A stop has a state and a summary of what
comes next.
"""

import logging
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility import inputs
from compatibility.pipelines import CASES, with_draw
from compatibility.recording import (
    EPOCH,
    SEED,
    output_folder,
    record_missing,
    recorded,
    summary,
)
from mploader import Loader
from support import through_json

WINDOW = 150
"""How many elements after each state are pinned."""
ENDED = "ended"
"""The step of a state that was saved after the loop."""
ALL = [(file, name) for file, cases in CASES.items() for name in cases]


def loader_of(case, folder, workers=0, share=None, **options):
    rank, world_size, remainder = share or case.share
    dataset = case.build(folder).random_map(with_draw)
    options |= {"rank": rank, "world_size": world_size, "remainder": remainder}
    return Loader(dataset, workers, seed=SEED, **options)


def run_epoch(loader, steps):
    """The rows of one epoch, and the states after those numbers of them."""
    loader.set_epoch(EPOCH)
    rows, states = [], {0: loader.state_dict()}
    for row in loader:
        rows.append(row)
        if len(rows) in steps:
            states[len(rows)] = loader.state_dict()
    return rows, through_json([(states | {ENDED: loader.state_dict()}).get(step) for step in steps])


def resume(loader, state):
    loader.load_state_dict(through_json(state))
    return summary(islice(loader, WINDOW))


def resume_twice(loader, state):
    """The second time from the state that today's loader saves, two steps on."""
    loader.load_state_dict(through_json(state))
    if len(rows := list(islice(loader, 2))) == 2:
        loader.load_state_dict(through_json(loader.state_dict()))
        rows += islice(loader, WINDOW - 2)
    return summary(rows)


def record(cases, folder, name):
    case = cases[name]
    with loader_of(case, folder) as loader:
        count = len(run_epoch(loader, [])[0])
        # The last is late enough for a buffer's anchor to have moved.
        steps = [min(3, count // 4), count * 45 // 100, count * 92 // 100]
        steps = [0, *steps, count, ENDED] if case.edges else steps
        rows, states = run_epoch(loader, steps)
        stops = []
        for step, state in zip(steps, states):
            following = islice(loader, WINDOW) if step == ENDED else rows[step : step + WINDOW]
            stops.append({"step": step, "next": summary(following), "state": state})
    for share in case.other_shares:
        with loader_of(case, folder, share=share) as loader:
            for stop in stops:
                stop.setdefault("other shares", []).append(resume(loader, stop["state"]))
    return {"epoch": summary(rows), "stops": stops}


@pytest.fixture
def case(file, name):
    return CASES[file][name]


def check_epoch(loader, entry):
    """For a loader that has had one of the states, and so goes by their rules."""
    rows, states = run_epoch(loader, [stop["step"] for stop in entry["stops"]])
    assert summary(rows) == entry["epoch"]
    # Later releases may add to the position, and so change the format and the checksum.
    for state, stop in zip(states, entry["stops"]):
        assert state.keys() == stop["state"].keys()
        assert state["fingerprint"] == stop["state"]["fingerprint"]


def check_resumes(loader, entry, resume=resume):
    # The deepest first, while the loader is new and has learned nothing about its files.
    for stop in reversed(entry["stops"]):
        assert resume(loader, stop["state"]) == stop["next"], f"from step {stop['step']}"


@pytest.mark.parametrize(("file", "name"), ALL)
def test_elements_draws_and_states_are_as_recorded(file, name, case, folder):
    entry = recorded(file)[name]
    with loader_of(case, folder) as loader:
        check_resumes(loader, entry, resume_twice)
        check_epoch(loader, entry)
    for number, share in enumerate(case.other_shares):
        with loader_of(case, folder, share=share) as loader:
            for stop in entry["stops"]:
                assert resume(loader, stop["state"]) == stop["other shares"][number], share


@pytest.mark.parametrize(("file", "name"), ALL)
def test_the_same_holds_with_workers(file, name, case, folder):
    # Clean workers take a second to start, so most cases fork theirs.
    start_method = "forkserver" if (file, name) in ALL[4::16] else "fork"
    with loader_of(case, folder, workers=2, start_method=start_method) as loader:
        check_resumes(loader, recorded(file)[name])
        check_epoch(loader, recorded(file)[name])


@pytest.mark.parametrize("file", CASES)
def test_no_entry_has_lost_its_case(file):
    assert recorded(file).keys() == CASES[file].keys()


class Stored:
    """Stands in for the loader of the release that saved `state`."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return through_json(self.state)

    def load_state_dict(self, state):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("files.json", "txt/few/shuffled"),
        ("files.json", "csv/9 with parts/buffer"),
        ("files.json", "interleave/parts, buffer"),
        ("ops.json", "scan of a dict/stream"),
    ],
)
def test_a_state_in_a_torch_distributed_checkpoint_resumes(file, name, case, folder, tmp_path):
    """torch reads only the keys that a fresh loader's state has, and fails if one is not stored."""
    from torch.distributed import checkpoint

    stop = recorded(file)[name]["stops"][-1]
    checkpoint.save({"loader": Stored(stop["state"])}, checkpoint_id=tmp_path)
    with loader_of(case, folder) as loader:
        checkpoint.load({"loader": loader}, checkpoint_id=tmp_path)
        assert summary(islice(loader, WINDOW)) == stop["next"]


if __name__ == "__main__":
    into = output_folder(__doc__)
    logging.getLogger("mploader").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        inputs.write_all(Path(scratch))
        for file, cases in CASES.items():
            record_missing(into / file, cases, partial(record, cases, Path(scratch)))
