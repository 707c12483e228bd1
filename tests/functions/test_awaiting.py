"""A function that calls an `async def` one without awaiting it is an error, in every op."""

import asyncio
from functools import partial

import pytest

from mploader import Dataset, ElementError, Error, Loader

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def fetch(x, *_):
    return x


async def forgets(x):
    return fetch(x)


async def stream(x=0):
    yield x


def call(*arguments):
    return fetch(*arguments)


class Source:
    __getitem__ = staticmethod(call)

    def __len__(self):
        return 9


class BatchSource(Source):
    __getitems__ = staticmethod(call)


CASES = {
    "map": lambda d: d.map(call),
    "one late element": lambda d: d.map(lambda x: call(x) if x == 77 else x),
    "a field": lambda d: d.map(lambda x: {"x": (x, call(x))}),
    "threads": lambda d: d.map(call, threads=2),
    "async def": lambda d: d.map(forgets),
    "batched map": lambda d: d.map(call, batched=True),
    "random_map": lambda d: d.random_map(call),
    "filter": lambda d: d.filter(call),
    "batched filter": lambda d: d.filter(call, batched=True),
    "take_while": lambda d: d.take_while(call),
    "flat_map": lambda d: d.flat_map(call),
    "items of a list": lambda d: d.flat_map(lambda x: [call(x)]),
    "interleave": lambda d: d.interleave(call, 2),
    "scan": lambda d: d.scan(0, call),
    "scan's state": lambda d: d.scan(0, lambda _, x: (call(x), x)),
    "scan's output": lambda d: d.scan(0, lambda state, x: (state, call(x))),
    "collate": lambda d: d.batch(2, collate=call),
    "unique": lambda d: d.unique(key=call),
    "split": lambda d: d.split([0.5, 0.5], key=call)[0],
    "buckets": lambda d: d.bucket_by_sequence_length(call, [1], [2, 2]),
    "batch_by_size": lambda d: d.batch_by_size(call, 9),
    "key_func": lambda d: d.group_by_window(call, lambda _, rows: rows, 2),
    "reduce_func": lambda d: d.group_by_window(int, call, 2),
    "window_size_func": lambda d: d.group_by_window(int, lambda _, rows: rows, None, call),
    "size_func": lambda d: Dataset.sample_from_datasets([d, d], size_func=call),
    "from_source": lambda _: Dataset.from_source(Source()),
    "__getitems__": lambda _: Dataset.from_source(BatchSource()),
    "from_generator": lambda _: Dataset.from_generator(call, args=[1]),
    "items of a generator": lambda _: Dataset.from_generator(lambda: map(call, range(9))),
}


def refused():
    return pytest.raises(Error, match=r"called fetch, which is an async def.*map or random_map")


@pytest.mark.parametrize("name", CASES)
def test_no_op_delivers_or_skips_a_coroutine(name):
    with refused():
        list(CASES[name](Dataset.range(99)).ignore_errors(whole_batches=True))


def test_other_callers_refuse_one_too(tmp_path):
    (tmp_path / "rows.csv").write_text("a\n1\n2\n")
    with refused():
        list(Dataset.from_csv(tmp_path / "rows.csv", {"a": call}).ignore_errors())
    with refused():
        Dataset.range(3).reduce(0, call)
    with Loader(Dataset.range(9).filter(call), 1) as loader, refused():
        list(loader)
    with refused(), Loader(Dataset.range(9).map(int), 1, worker_init=call) as loader:
        list(loader)


def test_the_cures_work():
    async def gathered(x):
        return [each async for each in stream(x)]

    numbers = Dataset.range(3)
    with pytest.raises(ElementError, match=r"async generator, of stream.*flat_map\(list\)"):
        list(numbers.flat_map(stream))
    assert list(numbers.map(gathered).flat_map(list)) == [0, 1, 2]
    assert list(numbers.map(partial(fetch, 7))) == [7, 7, 7]
    assert list(numbers.filter(lambda x: asyncio.run(fetch(x)))) == [1, 2]
