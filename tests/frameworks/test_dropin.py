"""`mploader.torch.DataLoader` beside torch's own."""

import collections
import os
import random
import signal
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import mploader
from mploader.tools.sharing import control
from mploader.torch import DataLoader
from support import eventually, exact, through_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Pair = collections.namedtuple("Pair", "a b")


class Rich(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, i):
        return {
            "tensors": (torch.full((70, 70), i), torch.tensor(i / 3, dtype=torch.bfloat16)),
            "numpy": Pair(np.full((2, 3), i, np.uint8).T, np.float32(i)),
            "python": [i, i / 2, i > 4, f"n{i}", b"x"],
            "plain": (i, i / 2, i > 4, str(i), np.uint16(i), collections.OrderedDict(z=i)),
        }


class Many(list):
    def __getitems__(self, indices):
        return [(self[index], len(indices)) for index in indices]


class Shares(data.IterableDataset):
    offset = 0

    def __iter__(self):
        info = data.get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return iter(range(self.offset + start, self.offset + 20 + 9 * start, step))


def shift(index):
    data.get_worker_info().dataset.offset = 100 * index


def seeded():
    return torch.Generator().manual_seed(5)


CASES = {
    "defaults": lambda: (Rich(), {}),
    "shuffle": lambda: (Rich(), {"batch_size": 4, "shuffle": True}),
    "generator": lambda: (
        Rich(),
        {"batch_size": 5, "shuffle": True, "drop_last": True, "generator": seeded()},
    ),
    "unbatched": lambda: (Rich(), {"batch_size": None, "sampler": [3, 1, 1]}),
    "weighted": lambda: (
        Rich(),
        {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(23), 9)},
    ),
    "batch sampler": lambda: (Rich(), {"batch_sampler": [[0], [5, 2, 7], [1, 1]]}),
    "distributed": lambda: (
        Rich(),
        {"batch_size": 4, "sampler": data.DistributedSampler(Rich(), 3, 1)},
    ),
    "collate": lambda: (
        Rich(),
        {"batch_size": 6, "collate_fn": lambda rows: data.default_collate(rows[::-1])},
    ),
    "keys": lambda: ({"a": 1, "b": 2}, {"batch_size": 2, "sampler": "abba", "pin_memory": True}),
    "getitems": lambda: (Many(range(10)), {"batch_size": 4}),
    "tensors": lambda: (data.TensorDataset(torch.eye(9), torch.arange(9)), {"batch_size": 2}),
    "empty": lambda: ([], {}),
    "iterable": lambda: (Shares(), {"batch_size": 3, "worker_init_fn": shift}),
    "iterable, whole batches": lambda: (Shares(), {"batch_size": 4, "drop_last": True}),
    "iterable, unbatched": lambda: (Shares(), {"batch_size": None}),
}


def two_epochs(kind, case, **more):
    torch.manual_seed(1)
    dataset, options = CASES[case]()
    loader, epochs = kind(dataset, **options, **more), []
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        epochs.append(list(loader))
    length = None if "iterable" in case else len(loader)
    return exact([epochs, length, torch.rand(1)])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("case", CASES)
def test_it_yields_what_torch_yields(case, workers):
    assert two_epochs(DataLoader, case, num_workers=workers) == two_epochs(
        data.DataLoader, case, num_workers=workers
    )


@pytest.mark.parametrize("case", ["shuffle", "iterable"])
@pytest.mark.parametrize(
    "more",
    [
        {"persistent_workers": True},
        {"multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_other_kinds_of_workers(case, more):
    assert two_epochs(DataLoader, case, num_workers=2, **more) == two_epochs(
        data.DataLoader, case, num_workers=2
    )


class Noisy(data.Dataset):
    def __init__(self):
        self.lock, self.scale = threading.Lock(), 1  # The lock works only under fork.

    def __len__(self):
        return 30

    def __getitem__(self, i):
        return i * self.scale, random.random(), np.random.rand(), torch.rand(1).item()


def noisy(workers, **options):
    return DataLoader(Noisy(), 4, shuffle=True, num_workers=workers, **options)


def test_random_transforms_give_the_same_bytes_at_any_count():
    runs = []
    for workers in (0, 1, 3):
        torch.manual_seed(3)
        loader = noisy(workers, persistent_workers=workers == 3)
        runs.append([(batch, torch.rand(1)) for _ in range(2) for batch in loader])
    assert exact(runs[0]) == exact(runs[1]) == exact(runs[2])
    assert torch.cat([draws for batch, _ in runs[0] for draws in batch[1:]]).unique().numel() == 180


def test_changes_to_the_dataset_reach_the_next_epoch_and_iterators_are_independent():
    loader = DataLoader(Noisy(), 30, num_workers=1)
    first = iter(loader)
    loader.dataset.scale = 2
    assert [next(iter(loader))[0].max(), next(first)[0].max()] == [58, 29]


@pytest.mark.parametrize("generator", [lambda: None, seeded])
@pytest.mark.parametrize("steps", [0, 3, 8, 9])
def test_resuming_with_another_count(steps, generator):
    torch.manual_seed(3)
    loader = noisy(2, generator=generator())
    batches = iter(loader)
    list(islice(batches, steps))
    state = through_json(loader.state_dict())
    expected = [list(batches)] * (steps < 9) + [list(loader)]
    torch.manual_seed(99)
    resumed = noisy(0, generator=generator())
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert exact([list(resumed) for _ in expected]) == exact(expected)


def test_resuming_an_iterable_dataset_and_a_distributed_sampler():
    for case in ["iterable", "distributed"]:
        (dataset, options), (twin, same) = CASES[case](), CASES[case]()
        loader, resumed = (
            DataLoader(dataset, num_workers=2, **options),
            DataLoader(twin, num_workers=2, **same),
        )
        getattr(loader.sampler, "set_epoch", int)(4)
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert exact(list(resumed)) == exact(list(batches))
    with pytest.raises(mploader.CheckpointError, match="different DataLoader"):
        noisy(0).load_state_dict(loader.state_dict())


def test_a_sampler_that_cannot_be_replayed_is_refused():
    class Secret:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(30).tolist())

    loader = DataLoader(Noisy(), 10, sampler=Secret())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(mploader.CheckpointError, match="does not give the order"):
        iter(loader)


def test_a_sampler_that_shares_a_generator_with_the_step_is_never_resumed_wrongly():
    class Lazy:
        def __iter__(self):
            return (random.randrange(30) for _ in range(5000))

    def stopped(step):
        loader = DataLoader(range(30), sampler=Lazy())
        batches = iter(loader)
        for _ in islice(batches, 10):
            step()
        state = loader.state_dict()
        rest = list(batches)
        loader.load_state_dict(state)
        return loader, rest

    loader, rest = stopped(int)
    assert list(loader) == rest
    with pytest.raises(mploader.CheckpointError, match="does not give the order"):
        iter(stopped(random.random)[0])


def test_persistent_workers_start_each_pass_from_its_seed():
    class Draws(data.IterableDataset):
        def __iter__(self):
            yield random.random()

    loader = DataLoader(Draws(), None, num_workers=2, persistent_workers=True)
    passes = [(torch.manual_seed(seed), list(loader))[1] for seed in (1, 1, 2, 1)]
    assert passes[0] == passes[1] == passes[3] != passes[2]


def test_a_state_saved_after_a_failure_tries_that_batch_again():
    class Crashing(Noisy):
        def __getitem__(self, i):
            return os.kill(os.getpid(), signal.SIGABRT) if i == 10 else i

    loader = DataLoader(Crashing(), 10, num_workers=1)
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        pytest.raises(mploader.WorkerCrashed, next, batches)
    mended = DataLoader(range(30), 10)
    mended.load_state_dict(loader.state_dict())
    assert [batch[0] for batch in mended] == [10, 20]


def test_a_resize_lasts_beyond_the_epoch_and_is_for_all_loaders_or_none():
    loader = DataLoader(range(30), 10, num_workers=1)
    batches, fixed = iter(loader), iter(DataLoader(Shares(), num_workers=1))
    with pytest.raises(mploader.Error, match="cannot change"):
        control.ask(os.getpid(), resize=2)
    assert loader._sized[1].workers == 1
    list(fixed)
    control.ask(os.getpid(), resize=3, name="range")
    list(batches)
    batches = iter(loader)
    eventually(lambda: len(control.ask(os.getpid(), name="range")[0]["workers"]) == 3)


def test_endless_and_failing_samplers():
    def failing():
        yield from range(3)
        raise OSError("no more")

    endless = DataLoader(range(7), None, sampler=iter(lambda: 5, None), num_workers=2)
    assert list(islice(endless, 5000)) == [5] * 5000
    got = []
    with pytest.raises(OSError, match="no more"):
        got.extend(DataLoader(range(7), None, sampler=failing(), num_workers=1))
    assert got == [0, 1, 2]


def test_errors_and_crashes_name_the_sample():
    class Fragile(Noisy):
        def __getitem__(self, i):
            return os.kill(os.getpid(), signal.SIGABRT) if i == 21 else 1 // (i - 6)

    batches = iter(DataLoader(Fragile(), 4, num_workers=2))
    next(batches)
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "source element 6" in caught.value.__notes__[0]
    with pytest.raises(mploader.WorkerCrashed, match="source element 21"):
        list(batches)
