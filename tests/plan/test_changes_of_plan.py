"""A stream that has two plans goes from one to the other with no element lost or repeated."""

import os
from itertools import islice

import pytest

from mploader import Dataset, Loader
from mploader.plan.explain import explain
from support import plain, read, through_json


def test_an_input_that_is_too_much_for_one_worker_is_shared_and_nothing_else_reopens(calls):
    def numbers():
        calls(0)
        yield from range(10**6)

    items = Dataset.range(20).flat_map(lambda x: range(1 if x else 600)).sleep(3000)
    located = items.map(lambda x: (x, os.getpid()))
    assert "cut here too" in located.explain()
    got = read(Dataset.zip(located, Dataset.from_generator(numbers)), 2)
    assert [(x, n) for (x, _), n in got] == list(zip([*range(600), *[0] * 19], range(619)))
    assert len({pid for (_, pid), _ in got[:600]}) == 2
    assert len(calls.values) == 1


@pytest.mark.parametrize("rank", [{}, {"rank": 1, "world_size": 2, "remainder": "keep"}])
def test_lanes_keep_their_order_and_states_across_resizes(rank):
    dataset = Dataset.range(3000).filter(lambda x: x % 4 or x < 40).shuffle(50).sleep(100)
    dataset = dataset.batch(3).lanes(4 if rank else 2)
    with Loader(dataset, 0, **rank) as inline:
        whole = plain(list(inline))
        with Loader(dataset, 2, memory="16kB", **rank) as loader:
            elements, got = iter(loader), []
            for workers in (3, 1, 3):
                got += islice(elements, 40)
                loader.resize(workers)
                assert len(loader.worker_pids) == workers
            got += islice(elements, 100)
            inline.load_state_dict(through_json(loader.state_dict()))
            assert plain(list(inline)) == whole[len(got) :]
            assert plain([*got, *elements]) == whole


def test_explain_gives_the_plan_for_the_number_of_workers():
    dataset = Dataset.range(99).filter(bool).shuffle(9).lanes(2)
    whole, divided = (explain(dataset._node, workers) for workers in (2, 3))
    assert whole == dataset.explain()
    assert "plan for up to 2 worker(s)" in whole and "workers      shuffle" in whole
    assert "plan for over 2 worker(s)" in divided and "coordinator  shuffle" in divided
    assert "workers      filter" in divided
