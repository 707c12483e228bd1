"""What datasets and samplers can observe of the loader that runs them: the same as under torch."""

import os

import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from mploader import Error
from mploader.torch import DataLoader
from support import through_json


class Curriculum(data.Sampler):
    """Endless, and steered by the training loop."""

    def __init__(self):
        self.level = self.drawn = 0

    def __iter__(self):
        while True:
            self.drawn += 1
            yield self.level


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 2, "prefetch_factor": 3}]
)
def test_a_sampler_of_the_users_is_drawn_when_torch_draws_it(options):
    def run(kind):
        sampler, seen = Curriculum(), []
        for step, batch in zip(
            range(12), kind(range(99), 2, sampler=sampler, **options), strict=False
        ):
            seen.append((batch.tolist(), sampler.drawn))
            sampler.level = step
        return seen

    assert run(DataLoader) == run(data.DataLoader)


class Shuffling(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __iter__(self):
        return (int(torch.randint(50, (), generator=self.generator)) for _ in range(20))


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (1, 2)])
def test_a_sampler_of_the_users_resumes_at_another_count(before, after):
    def make(workers):
        return DataLoader(range(50), 2, sampler=Shuffling(), num_workers=workers)

    whole, loader, resumed = torch.cat(list(make(0))), make(before), make(after)
    batches = iter(loader)
    taken = [next(batches) for _ in range(3)]
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert torch.cat(taken + list(resumed)).equal(whole)


class ItsOwnIterator(data.IterableDataset):
    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        self.count += 1
        if self.count > 5:
            raise StopIteration
        return self.count

    def __len__(self):
        return 5


@pytest.mark.parametrize("workers", [0, 1])
def test_iter_is_called_once(workers):
    batches = DataLoader(ItsOwnIterator(), 2, num_workers=workers)
    assert [batch.tolist() for batch in batches] == [[1, 2], [3, 4], [5]]


def test_an_iterable_dataset_that_workers_repeat_is_an_error():
    loader = DataLoader(ItsOwnIterator(), num_workers=2)
    assert len(loader) == 5
    with pytest.raises(Error, match="get_worker_info"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_sharded_and_shuffled_alike(workers):
    def run(kind):
        torch.manual_seed(0)
        pipe = IterableWrapper(range(30)).shuffle(buffer_size=7).sharding_filter()
        return [int(item) for item in kind(pipe, shuffle=True, num_workers=workers)]

    assert run(DataLoader) == run(data.DataLoader)
    assert sorted(run(DataLoader)) == list(range(30))


def test_objects_are_not_copied_without_workers():
    things = [{"list": [number]} for number in range(3)]
    given = DataLoader(things, None, collate_fn=lambda thing: thing)
    assert all(a is b for a, b in zip(given, things, strict=True))


@pytest.mark.parametrize("workers", [0, 1])
def test_channels_last_survives(workers):
    def collate(images):
        return torch.stack(images).contiguous(memory_format=torch.channels_last)

    images = torch.rand(4, 3, 40, 50)
    (batch,) = DataLoader(images, 4, collate_fn=collate, num_workers=workers)
    assert batch.is_contiguous(memory_format=torch.channels_last) and batch.equal(images)


@pytest.mark.parametrize("workers", [0, 1])
def test_keys_may_be_anything(workers):
    table = {"a": 1, (2, "b"): 2, 1 << 70: 3, 0.5: 4, None: 5}
    batches = DataLoader(table, 2, sampler=list(table), num_workers=workers)
    assert torch.cat(list(batches)).tolist() == [1, 2, 3, 4, 5]


def test_each_worker_has_its_own_offset_in_a_file_opened_before_the_fork(tmp_path):
    (tmp_path / "numbers").write_bytes(bytes(range(256)))

    class Seeking(data.Dataset):
        def __len__(self):
            return 4096

        def __getitem__(self, index):
            file.seek(index % 256)
            os.sched_yield()
            return file.read(1)[0]

    with open(tmp_path / "numbers", "rb", buffering=0) as file:
        got = torch.cat(list(DataLoader(Seeking(), 8, num_workers=3)))
        assert got.tolist() == list(range(256)) * 16 and file.tell() == 0


def test_it_can_be_named_with_a_type():
    assert DataLoader[int].__origin__ is DataLoader
