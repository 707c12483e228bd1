"""Draws from torch, tensors that are filled again, and both of these in the drop-in."""

import random

import numpy as np
import pytest
import torch

from mploader import Dataset
from mploader.torch import DataLoader
from support import read

COUNT = 96


@pytest.mark.parametrize("op", ["map", "seed_globals", "flat_map", "from_generator"])
def test_torch_is_seeded_also_where_the_function_is_first_to_import_it(op):
    def draw(_=None):
        import torch

        return torch.rand(1, dtype=torch.float64).item()

    dataset = {
        "map": Dataset.range(20).map(draw),
        "seed_globals": Dataset.range(20).map(draw, seed_globals=True),
        "flat_map": Dataset.range(10).flat_map(lambda _: (draw() for _ in range(2))),
        "from_generator": Dataset.from_generator(lambda: (draw() for _ in range(20))),
    }[op]
    before = torch.get_rng_state()
    values = list(dataset)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(set(values)) == 20
    assert read(dataset, 1) == values


def test_a_held_torch_generator_is_seeded():
    generator = torch.Generator()
    dataset = Dataset.range(20).map(lambda _: torch.rand(1, generator=generator).item())
    values = list(dataset)
    assert len(set(values)) == 20
    assert list(dataset) == values


def test_a_tensor_that_is_filled_again_is_copied():
    buffer, array = torch.zeros(3), np.zeros(3)
    for make in (
        lambda n: buffer.fill_(n),
        lambda n: buffer.fill_(n)[1:],
        lambda n: buffer.fill_(n).detach(),
        lambda n: buffer.fill_(n).numpy(),
        lambda n: torch.from_numpy(array).fill_(n),
    ):
        assert [x[0] for x in Dataset.range(COUNT).map(make)] == list(range(COUNT))


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, *_):
        return self.rng.random()


class Noisy:
    def __init__(self):
        self.transform, self.lazy = Noise(), None

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random()
        return self.transform(), self.lazy.random()


def test_the_drop_in_seeds_held_generators_for_each_batch():
    def epochs(workers):
        noise, seed = Noise(), torch.Generator().manual_seed(0)
        loader = DataLoader(
            Noisy(),
            4,
            num_workers=workers,
            generator=seed,
            collate_fn=lambda samples: [*np.ravel(samples), noise()],
        )
        return [value for _ in range(2) for batch in loader for value in batch]

    values = epochs(2)
    assert len(set(values)) == len(values)
    assert epochs(0) == values


class Shares(torch.utils.data.IterableDataset):
    """All workers draw the same order, and each takes its share."""

    def __init__(self):
        self.order, self.transform, self.buffer = random.Random(0), Noise(), np.zeros(1)

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for n in self.order.sample(range(COUNT), COUNT)[info.id :: info.num_workers]:
            self.buffer[:] = n
            yield self.buffer, self.transform()


def test_workers_of_an_iterable_share_their_order_but_not_their_transforms_draws():
    numbers, draws = map(torch.cat, zip(*DataLoader(Shares(), 4, num_workers=2), strict=True))
    assert sorted(numbers.ravel().tolist()) == list(range(COUNT))
    assert len(set(draws.tolist())) == COUNT


class Refilling:
    def __init__(self):
        self.buffer = np.zeros(50_000)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {"batch_size": 4}),
        (1, {"batch_size": 4}),
        (1, {"batch_size": 1}),
        (1, {"batch_size": None}),
        (1, {"batch_size": 1, "collate_fn": list}),
    ],
)
def test_the_drop_in_copies_a_buffer_that_is_filled_again(workers, options):
    batches = list(DataLoader(Refilling(), num_workers=workers, **options))
    firsts = [row[0] for batch in batches for row in np.atleast_2d(np.asarray(batch))]
    assert firsts == list(range(COUNT))
