"""Folders of `torch.distributed.checkpoint` that jobs have written. Add to them, and change none.

Running this file as a script, under `torchrun --nproc-per-node 2`, writes those that are missing.
Beside torch's files, `rest.json` in each has summaries of the steps that its job went on to read.
"""

import json
import os
import sys
import tempfile
from itertools import islice, zip_longest
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed import checkpoint

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from compatibility import inputs
from compatibility.cases import indexed, stream
from compatibility.pipelines import with_draw
from compatibility.recording import EPOCH, FOLDER, SEED, summary
from compatibility.variants import FILES
from mploader import Dataset, Loader

CHECKPOINTS = FOLDER / "checkpoints"
RANKS, STEP = 2, 7


def mixture(folder):
    sources = [
        FILES[name](folder).shuffle_blocks().repeat() for name in ("from_text", "from_jsonl")
    ]
    tokens = Dataset.sample_from_datasets(sources, [3, 1]).map(lambda row: list(str(row).encode()))
    return tokens.pack(64).batch(2).lanes(4).take(60)


CASES = {
    "indexed": lambda _: indexed().shuffle().batch(7),
    "files": lambda folder: FILES["from_csv"](folder).shuffle_blocks().shuffle(9).batch(50),
    "endless-lanes": mixture,
    "finite-lanes": lambda _: stream().shuffle(9).batch(7).lanes(4),
}


def loader_of(name, folder, **share):
    return Loader(
        CASES[name](folder).random_map(with_draw), 0, seed=SEED, remainder="keep", **share
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", CASES)
def test_a_stored_folder_resumes_on_as_many_ranks_and_on_one(name, folder):
    rest = json.loads((CHECKPOINTS / name / "rest.json").read_text())
    shares = [(rank, RANKS, rest["ranks"][rank]) for rank in range(RANKS)]
    for rank, size, expected in [*shares, (0, 1, rest["together"])]:
        with loader_of(name, folder, rank=rank, world_size=size) as loader:
            checkpoint.load({"loader": loader}, checkpoint_id=CHECKPOINTS / name)
            assert summary(loader) == expected, f"rank {rank} of {size}"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", CASES)
def test_a_stored_folder_goes_on_through_further_folders(name, folder, tmp_path):
    path, rows = CHECKPOINTS / name, []
    for steps in (0, 3, None):
        with loader_of(name, folder, world_size=1) as loader:
            checkpoint.load({"loader": loader}, checkpoint_id=path)
            rows += islice(loader, steps)
            checkpoint.save({"loader": loader}, checkpoint_id=(path := tmp_path / str(steps)))
    assert summary(rows) == json.loads((CHECKPOINTS / name / "rest.json").read_text())["together"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", CASES)
def test_a_stored_folder_is_traced_as_its_ranks_resume(name, folder):
    # Late, since this file also records under releases that lack them.
    from mploader.cli.state_files import read_job_state
    from mploader.cli.trace import trace
    from mploader.runtime.session import Session

    saved, target = read_job_state(str(CHECKPOINTS / name)), Session.of(loader_of(name, folder))
    traced = trace(target, False, saved, RANKS, range(1, 2), lambda origin: origin[:3]).elements
    for rank in range(RANKS):
        with loader_of(name, folder, rank=rank, world_size=RANKS) as loader:
            checkpoint.load({"loader": loader}, checkpoint_id=CHECKPOINTS / name)
            assert traced[rank].origins == [origin[:3] for origin in loader.trace(2)[1]]


def test_no_folder_has_lost_its_case():
    assert {path.name for path in CHECKPOINTS.iterdir()} == CASES.keys()


def record(name, folder):
    with loader_of(name, folder, distributed=True) as loader:
        loader.set_epoch(EPOCH)
        rows, ranks = iter(loader), [None] * RANKS
        assert len(list(islice(rows, STEP))) == STEP
        checkpoint.save({"loader": loader}, checkpoint_id=name)
        dist.all_gather_object(ranks, list(rows))
    if dist.get_rank() == 0:
        together = [row for step in zip_longest(*ranks) for row in step if row is not None]
        rest = {"ranks": list(map(summary, ranks)), "together": summary(together)}
        Path(name, "rest.json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    CHECKPOINTS.mkdir(exist_ok=True)
    os.chdir(CHECKPOINTS)  # torch stores the path that it is given.
    missing = [name for name in CASES if not Path(name).exists()]
    dist.init_process_group("gloo")
    dist.barrier()
    with tempfile.TemporaryDirectory() as scratch:
        inputs.write_all(Path(scratch))
        for name in missing:
            record(name, Path(scratch))
    dist.destroy_process_group()
