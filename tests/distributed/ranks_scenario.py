"""Run on three ranks: waits for a rank that is late or gone, and the drop-in's checkpoints.

A rank is late until the others have said that they wait for it, so nothing here depends on speed.
"""

import contextlib
import logging
import os
import random
import signal
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import CheckpointError, Dataset, Error, Loader
from mploader.distributed import waits
from support import eventually
from support.scenarios import check

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST = SIZE - 1
IS_TORCH = sys.argv[1] == "torch"

if IS_TORCH:
    import torch
    import torch.distributed as dist
    from torch.distributed import checkpoint as dcp
    from torch.utils import data

    from mploader.torch import DataLoader, internals

    dcp.save({"loader": DataLoader(range(8))}, checkpoint_id=f"alone-{RANK}")
    dist.init_process_group("gloo")
else:
    import jax

    jax.distributed.initialize(f"127.0.0.1:{sys.argv[2]}", SIZE, RANK)

waits.FIRST_WARNING_SECONDS = 0.1
logging.getLogger("mploader").addHandler(logging.FileHandler(f"log-{RANK}"))


def lanes(count, fn=int, workers=0, **options):
    """Its length keeps each check's loaders apart from those of the others."""
    dataset = Dataset.range(count).filter(lambda _: True).map(fn).lanes(6)
    return Loader(dataset, workers, **{"distributed": True, "start_method": "fork"} | options)


def share(count):
    return list(range(RANK, count, SIZE))


def meet(name):
    """A barrier that uses neither the job's store nor its connections."""
    Path(f"{name}-{RANK}").touch()
    eventually(lambda: all(Path(f"{name}-{rank}").exists() for rank in range(SIZE)))


def named_from_now(purpose):
    """Returns a function that waits until all other ranks have named the last, and only that."""
    logs = [Path(f"log-{rank}") for rank in range(LAST)]
    said = lambda log: log.read_text().count(f"for rank {LAST} {purpose}")
    before = list(map(said, logs))
    return lambda: eventually(lambda: all(said(log) > n for log, n in zip(logs, before)))


def late(name, purpose="to reach its step"):
    meet(f"before {name}")
    until_named = named_from_now(purpose)
    meet(name)
    return until_named if RANK == LAST else lambda: None


with check("a rank that starts late is named"), lanes(60) as loader:
    late("start")()
    assert list(loader) == share(60)

with check("a rank that is late for an epoch is named"), lanes(66, workers=1) as loader:
    loader.set_epoch(5 if RANK == LAST else 0)
    iter(loader)
    late("epoch")()
    loader.set_epoch(0)
    assert list(loader) == share(66)

with check("a rank with slow data is named"):
    wait = late("slow")

    def slow_at_the_end(number):
        if number == 71:
            wait()
        return int(number)

    with lanes(72, slow_at_the_end) as loader:
        assert list(loader) == share(72)

with check("a rank that does not gather is named"), lanes(78, remainder="keep") as loader:
    late("gather", "to call state_dict(gather=True)")()
    assert all(f"lane {lane}" in loader.state_dict(gather=True) for lane in range(6))

with check("a rank that closes its loader unread ends the wait"), lanes(84) as loader:
    if RANK != LAST:
        with pytest.raises(Error, match=f"rank {LAST} has closed its loader"):
            list(loader)

with check("a loader that needs no agreement may be one rank's alone"):
    if RANK == 0:
        lanes(90, remainder="keep").close()
    with lanes(90) as loader:
        assert list(loader) == share(90)

with check("all ranks skip together in finite lanes"):
    # One rank has an element more than the others.
    for remainder, workers in [("drop", 1), ("pad", 0)]:
        with lanes(121, workers=workers, remainder=remainder) as loader:
            steps = [(number, loader.state_dict()) for number in loader]
            assert [number for number, _ in steps][: 120 // SIZE] == share(120)
            loader.skip(7)
            assert next(elements := iter(loader)) == steps[7][0]
            loader.skip(len(steps) - 10)
            assert list(elements) == [number for number, _ in steps[-2:]]
            loader.load_state_dict(steps[2][1])
            loader.skip(9)
            assert loader.state_dict() == steps[11][1]
            loader.skip(999)
            assert not list(loader)
            meet(f"skipped with {remainder}")

if not IS_TORCH:
    meet("end")
    sys.exit()


@contextlib.contextmanager
def job_timeout(seconds):
    store = internals.store_of(dist.group.WORLD)
    before = store.timeout
    store.set_timeout(timedelta(seconds=seconds))
    yield
    store.set_timeout(before)


with check("the wait for a rank that never comes ends"):
    with job_timeout(1):
        loader = lanes(96)
    # Only rank 0 waits, so that nothing else ends its wait.
    if RANK == 0:
        with pytest.raises(
            Error, match=r"for ranks 1, 2 to reach its step, which is the job's timeout"
        ):
            list(loader)
    meet("timeout")
    if RANK != 0:
        with pytest.raises(Error, match="rank 0 has closed"):
            list(loader)
    loader.close()

with check("a frozen rank is named"), lanes(102) as loader:
    assert list(loader) == share(102)
    meet("before freezing")
    until_named = named_from_now("to reach its step")
    meet("freezing")
    if RANK == LAST and (thawer := os.fork()) == 0:
        try:
            os.kill(os.getppid(), signal.SIGSTOP)
            until_named()
        finally:
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(sys.exc_info()[0] is not None)
    assert RANK != LAST or os.waitpid(thawer, 0)[1] == 0
    assert list(loader) == share(102)

with check("new_group beside a loader that connects"), lanes(108, workers=1) as loader:
    # Rank 0 waits inside the job's store, for ranks that first want a batch.
    batches = iter(loader)
    first = [] if RANK == 0 else [next(batches)]
    dist.new_group(list(range(SIZE)))
    assert first + list(batches) == share(108)

with check("a loader on a subgroup, and then one on all ranks"):
    pair = dist.new_group([1, 2])
    if RANK != 0:
        with lanes(114, distributed=pair) as loader:
            assert list(loader) == list(range(RANK - 1, 114, 2))
    with lanes(114) as loader:
        assert list(loader) == share(114)


class Noisy(data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(999)])


class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([100 * RANK + n, random.randrange(999)]) for n in range(12))


class OwnGenerator(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(int(torch.randint(999, ())))

    def __iter__(self):
        return iter(torch.randperm(20 + RANK, generator=self.generator).tolist())


DROP_INS = {
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy())),
    "own generator": lambda: DataLoader(Noisy(), 2, sampler=OwnGenerator()),
    "own length": lambda: DataLoader(range(20 + 2 * RANK), 2, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 2, num_workers=1),
}


def epoch_of(loader, epoch=None):
    if epoch is not None and hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return (batch.tolist() for batch in loader)


with check("each rank's drop-in resumes from its own state"):
    for name, make in DROP_INS.items():
        torch.manual_seed(RANK)
        batches = epoch_of(loader := make(), 3)
        list(islice(batches, 1 + RANK))
        dcp.save({"loader": loader}, checkpoint_id=f"{name}/inside")
        rest = list(batches)
        dcp.save({"loader": loader}, checkpoint_id=f"{name}/between")
        following = list(epoch_of(loader, 4))

        torch.manual_seed(99)
        dcp.load({"loader": (loader := make())}, checkpoint_id=f"{name}/inside")
        assert [list(epoch_of(loader)), list(epoch_of(loader, 4))] == [rest, following], name
        # As a program does that nests its states.
        states = {"loader": (loader := make()).state_dict()}
        dcp.load(states, checkpoint_id=f"{name}/between")
        loader.load_state_dict(states["loader"])
        assert list(epoch_of(loader, 4)) == following, name

with check("a drop-in's checkpoint from another world size is refused"):
    with pytest.raises(CheckpointError, match=f"rank 0 of 1.*rank {RANK} of 3.*world size"):
        dcp.load({"loader": DataLoader(range(8))}, checkpoint_id=f"alone-{RANK}")
    with pytest.raises(dcp.CheckpointException, match=f"Missing key.*rank {RANK} of 3"):
        dcp.load({"loader": DataLoader(range(8)).state_dict()}, checkpoint_id=f"alone-{RANK}")

with check("all ranks may load rank 0's drop-in, and a rank's own is checked"):
    made = lambda seed: DataLoader(range(30), sampler=data.DistributedSampler(range(30), seed=seed))
    next(batches := epoch_of(loader := made(0), 3))
    dist.broadcast_object_list(first := [loader.state_dict()])
    (resumed := made(0)).load_state_dict(first[0])
    (reseeded := made(1)).load_state_dict(loader.state_dict())
    assert list(epoch_of(resumed)) == list(batches)
    with pytest.raises(CheckpointError, match="does not give the order"):
        iter(reseeded)

dist.barrier()
dist.destroy_process_group()
