"""`threads=` and `async def`: the same bytes, errors and blame, with many calls at once."""

import asyncio
import os
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

from mploader import Dataset, Loader, WorkerCrashed, WorkerTimeout
from support import exact, read

SHAPES = {
    "indexed": lambda op: op(Dataset.range(300)).shuffle().batch(7),
    "stream": lambda op: op(Dataset.range(300).filter(bool)).batch(7),
    "after a buffer": lambda op: op(Dataset.range(300).shuffle(9)),
    "zip and mix": lambda op: Dataset.sample_from_datasets(
        [
            Dataset.zip(op(Dataset.range(99)), Dataset.range(99).map(str)).repeat(),
            op(Dataset.range(50)).repeat(),
        ]
    ).take(300),
    "a mix that runs out": lambda op: Dataset.sample_from_datasets(
        [op(Dataset.range(99)), op(Dataset.range(50))]
    ),
    "lanes": lambda op: op(Dataset.range(300)).filter(bool).lanes(2),
}


def noisy(x, rng):
    time.sleep(x % 3 / 1000)
    return x + rng.random() + 0 * (1 // int(x % 41))


async def noisy_async(x, rng):
    await asyncio.sleep(x % 3 / 1000)
    return x + rng.random() + 0 * (1 // int(x % 41))


def outcomes(dataset, workers, **options):
    with Loader(dataset, workers, start_method="fork", **options) as loader:
        elements, result = iter(loader), []
        while True:
            try:
                result.append(exact(next(elements)))
            except StopIteration:
                return result
            except ZeroDivisionError as error:
                result.append(error.__notes__[0].split(", ")[1])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("fn", "threads"), [(noisy, 5), (noisy_async, None)])
def test_elements_and_errors_are_those_of_the_plain_op(shape, fn, threads):
    threaded = SHAPES[shape](lambda d: d.random_map(fn, threads=threads).map(float, threads=2))
    plain = SHAPES[shape](lambda d: d.random_map(noisy).map(float))
    assert outcomes(threaded, 0) == outcomes(threaded, 2) == outcomes(plain, 0)
    share = {"rank": 1, "world_size": 2, "remainder": "keep"}
    assert outcomes(threaded, 1, **share) == outcomes(plain, 0, **share)
    assert Loader(threaded).state_dict() == Loader(plain).state_dict()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shape", ["indexed", "stream", "after a buffer"])
def test_calls_stay_in_flight_across_chunks_and_never_pass_the_count(shape, workers):
    # Calls are numbered in their order, since from Python 3.13 on, threads begin them in another.
    going, begun, order = [], [], []
    read(SHAPES[shape](lambda d: d.map(lambda x: order.append(x) or x)), 0)

    def wait(x):
        """Every 8th call, such as the last of a chunk, ends only once 6 later ones have begun."""
        number = order.index(x) + 1
        begun.append(x)
        going.append(x)
        at_once = len(going)
        deadline = time.monotonic() + 5
        while number % 8 == 0 and 16 < number < 250 and len(begun) < number + 6:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        going.remove(x)
        return at_once

    at_once = read(SHAPES[shape](lambda d: d.map(wait, threads=8)), workers, start_method="fork")
    assert 1 < np.hstack(at_once).max() <= 8


def test_a_crash_and_a_timeout_name_their_element():
    def faulty(kind, x):
        time.sleep(0.002)
        if x == 70 and kind == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600 * (x == 70))
        return x

    async def stalls(x):
        await asyncio.sleep(600 * (x == 70))
        return x

    numbers = Dataset.range(400)
    for dataset, error in [
        (numbers.map(partial(faulty, "crash"), threads=16), WorkerCrashed),
        (numbers.filter(lambda x: True).map(partial(faulty, "stall"), threads=16), WorkerTimeout),
        (numbers.map(stalls), WorkerTimeout),
    ]:
        got = []
        with (
            Loader(dataset, 1, timeout=1, start_method="fork") as loader,
            pytest.raises(error, match="source element 70"),
        ):
            got += loader
        assert got == list(range(70))


def test_what_cannot_run_at_once_is_refused():
    for options in [{"seed_globals": True}, {"batched": True}]:
        with pytest.raises(ValueError, match="threads or async def"):
            Dataset.range(3).map(int, threads=2, **options)
        with pytest.raises(ValueError, match="threads or async def"):
            Dataset.range(3).map(noisy_async, **options)
    for op in (Dataset.filter, Dataset.take_while, Dataset.flat_map):
        with pytest.raises(TypeError, match="cannot be an async def"):
            op(Dataset.range(3), noisy_async)


ABOVE = {
    "batch": lambda d: d.batch(8),
    "split and sample": lambda d: d.split([0.5, 0.5])[0].weighted_sample(np.ones(100), 100),
    "repeat and skip": lambda d: d.repeat(2).skip(5),
    "concatenate": lambda d: Dataset.range(3).concatenate(d),
    "zip": lambda d: Dataset.zip(Dataset.range(200), d),
    "mix": lambda d: Dataset.sample_from_datasets([d.repeat(), d.repeat()]).take(100),
    "map and replace": lambda d: d.map(float).ignore_errors(replace=True),
}


@pytest.mark.parametrize("above", ABOVE)
def test_later_steps_begin_while_one_waits_and_no_element_is_made_twice(above):
    begun, plain, many_have_begun = [], [], threading.Event()

    def wait(x):
        begun.append(x)
        if len(begun) > 16:  # Two full steps.
            many_have_begun.set()
        assert begun[0] is not x or many_have_begun.wait(10)
        return x

    numbers = Dataset.from_source([1000 + number for number in range(200)]).map(str)
    expected = read(ABOVE[above](numbers.map(lambda x: plain.append(x) or x)), 0)
    assert exact(read(ABOVE[above](numbers.map(wait, threads=8)), 0)) == exact(expected)
    assert sorted(begun) == sorted(plain)
