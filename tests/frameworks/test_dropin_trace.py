"""The drop-in's `trace` gives the sampler's next indices with their samples, and moves nothing."""

import os
from itertools import islice

import pytest
import torch
from torch.utils import data

from mploader import Error, Origin
from mploader.torch import DataLoader
from support import through_json


class Noisy(data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, int(torch.randint(1 << 30, ()))


class Counting(data.Sampler):
    """Its order changes with each `iter`, and it is drawn from only as far as torch would."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([(index * 5 + self.passes) % 22 for index in range(22)])


def samples_in(batches):
    return [list(zip(*(field.tolist() for field in batch))) for batch in batches]


def values_in(traced):
    assert all(each[:3] == ("Noisy", None, each.value[0]) for step in traced for each in step)
    return [[origin.value for origin in step] for step in traced]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("has_generator", [False, True])
def test_it_gives_the_next_samples_from_any_position(workers, has_generator):
    def new():
        generator = torch.Generator().manual_seed(1) if has_generator else None
        return DataLoader(Noisy(), 4, shuffle=True, num_workers=workers, generator=generator)

    torch.manual_seed(0)
    epochs = [samples_in(loader) for loader in [new()] * 2]
    torch.manual_seed(0)
    loader = new()
    assert values_in(loader.trace(9)) == epochs[0]
    batches = iter(loader)
    assert samples_in(islice(batches, 2)) == epochs[0][:2]
    state, drawn = through_json(loader.state_dict()), torch.get_rng_state()
    assert values_in(loader.trace(2)) == epochs[0][2:4]
    assert through_json(loader.state_dict()) == state and torch.equal(torch.get_rng_state(), drawn)
    assert samples_in(batches) == epochs[0][2:]
    assert values_in(loader.trace()) == epochs[1][:1]
    assert samples_in(loader) == epochs[1]
    resumed = new()
    resumed.load_state_dict(state)
    assert values_in(resumed._trace(9, skip=1)) == epochs[0][3:]
    assert resumed._trace(1, skip=4) == resumed.trace(0) == []
    assert samples_in(resumed) == epochs[0][2:]


def test_a_sampler_with_a_state_of_its_own_does_not_move():
    loader = DataLoader(Noisy(), 4, sampler=Counting())
    traced = values_in(loader.trace(6))
    assert loader.sampler.passes == 0 and samples_in(loader) == traced
    loader.sampler.kept = (index for index in ())
    with pytest.raises(Error, match="copy of the sampler"):
        loader.trace()


def test_samples_are_read_after_worker_init_fn_and_keys_may_be_anything():
    class Opened:
        def __getitem__(self, key):
            return key, self.pid

    def open_files(worker):
        data.get_worker_info().dataset.pid = os.getpid()

    loader = DataLoader(Opened(), None, sampler="ab", num_workers=1, worker_init_fn=open_files)
    (first,), (second,) = loader.trace(3)
    assert first == Origin("Opened", None, "a", ("a", second.value[1])) and second.record == "b"


def test_an_iterable_dataset_is_refused():
    with pytest.raises(TypeError, match="iterable dataset has none"):
        DataLoader(data.ChainDataset([])).trace()
