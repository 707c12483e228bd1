"""Folders of `torch.distributed.checkpoint` with drop-ins and prepared loaders. Add, and change none.

Running this file as a script, alone or under `torchrun --nproc-per-node 2`, writes the folder for
today's format and that many ranks. `rest.json` in it has what each rank's loaders went on to give.
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils import data

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility.recording import EPOCH, FOLDER, SEED
from compatibility.torch_cases import STEP, Stream, Transformed, lists, prepared, start
from mploader import CheckpointError
from mploader.torch import DataLoader

CHECKPOINTS = FOLDER / "dropin-checkpoints"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def distributed(seed, rank):
    sampler = data.DistributedSampler(range(45), num_replicas=2, rank=rank)
    return DataLoader(range(45), 4, sampler=sampler, generator=seeded(seed))


CASES = {
    "shuffled": lambda seed, _: DataLoader(Transformed(), 3, True, generator=seeded(seed)),
    "iterable": lambda seed, _: DataLoader(Stream(), 4, generator=seeded(seed)),
    "distributed": distributed,
}
STEPS = {"inside": STEP, "between": None}
PREPARED = ["lanes", "map-style", "iterable"]


def rest_of(folder, rank=0):
    return json.loads((CHECKPOINTS / folder / "rest.json").read_text())[rank]


def epochs_of(loader, moment):
    return [lists(loader) if moment == "inside" else [], lists(start(loader, EPOCH + 1))]


@pytest.mark.parametrize("moment", STEPS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("folder", ["1-on-1", "3-on-1"])
def test_a_stored_drop_in_resumes(folder, name, moment):
    key, loader = f"{name} {moment}", CASES[name](SEED + 9, 0)
    checkpoint.load({key: loader}, checkpoint_id=CHECKPOINTS / folder)
    assert epochs_of(loader, moment) == rest_of(folder)[key]


@pytest.mark.parametrize("name", PREPARED)
@pytest.mark.parametrize("folder", ["1-on-1", "3-on-1"])
def test_a_stored_prepared_loader_resumes(folder, name):
    with prepared(name, SEED + 1) as loader:
        checkpoint.load({f"prepared {name}": loader}, checkpoint_id=CHECKPOINTS / folder)
        assert [lists(loader), lists(loader)] == rest_of(folder)[f"prepared {name}"]


@pytest.mark.parametrize("moment", STEPS)
@pytest.mark.parametrize("rank", [0, 1])
def test_one_copy_for_two_ranks_opens_only_where_it_holds_each_ranks_order(rank, moment):
    key, loader = f"distributed {moment}", distributed(SEED + 9, rank)
    checkpoint.load({key: loader}, checkpoint_id=CHECKPOINTS / "1-on-2")
    assert epochs_of(loader, moment) == rest_of("1-on-2", rank)[key]
    for name in ["shuffled", "iterable"]:
        loaders = {f"{name} {moment}": CASES[name](SEED, rank)}
        with pytest.raises(CheckpointError, match="one copy for all ranks"):
            checkpoint.load(loaders, checkpoint_id=CHECKPOINTS / "1-on-2")


def test_the_states_of_two_ranks_are_refused_on_one():
    with pytest.raises(CheckpointError, match=r"rank 0 of 2.*rank 0 of 1"):
        loaders = {"distributed inside": distributed(SEED, 0)}
        checkpoint.load(loaders, checkpoint_id=CHECKPOINTS / "3-on-2")


@pytest.mark.parametrize("folder", ["1-on-1", "3-on-1"])
def test_a_converted_folder_opens(folder, tmp_path):
    dcp_to_torch_save(CHECKPOINTS / folder, tmp_path / "all.pt")
    loader = CASES["shuffled"](SEED + 9, 0)
    loader.load_state_dict(torch.load(tmp_path / "all.pt")["shuffled inside"])
    assert epochs_of(loader, "inside") == rest_of(folder)["shuffled inside"]


def record(rank, size):
    states, rest = {}, {}
    for name, make in CASES.items():
        for moment, steps in STEPS.items():
            batches = start(loader := make(SEED + rank, rank), EPOCH)
            list(islice(batches, steps))
            states[f"{name} {moment}"] = loader.state_dict()
            rest[f"{name} {moment}"] = [lists(batches), lists(start(loader, EPOCH + 1))]
    for name in PREPARED if size == 1 else ():
        with prepared(name, SEED) as loader:
            list(islice(batches := iter(loader), STEP))
            states[f"prepared {name}"] = loader.state_dict()
            rest[f"prepared {name}"] = [lists(batches), lists(loader)]
    folder, ranks = Path(f"{states['shuffled inside']['format']}-on-{size}"), [rest] * size
    is_missing = not folder.exists()
    if size > 1:
        dist.all_gather_object(ranks, rest)
    if is_missing:
        checkpoint.save(states, checkpoint_id=folder)
        if rank == 0:
            (folder / "rest.json").write_text(json.dumps(ranks) + "\n")


if __name__ == "__main__":
    CHECKPOINTS.mkdir(exist_ok=True)
    os.chdir(CHECKPOINTS)  # torch stores the path that it is given.
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    record(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
