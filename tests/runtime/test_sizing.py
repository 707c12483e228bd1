"""The sizes of steps and splits, on made-up clocks."""

import random

import pytest

from mploader.graph.measuring.chunk_sizing import CHUNK_BYTES, STEP_SECONDS, ChunkSizer


def sizes(seconds_for, steps=60, row_bytes=1):
    sizer, result = ChunkSizer(), []
    for _ in range(steps):
        result.append(sizer.size)
        sizer.record(sizer.size, seconds_for(sizer.size), sizer.size * row_bytes, CHUNK_BYTES)
    return result


@pytest.mark.parametrize("fixed", [0.009, 0.03, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_fixed_cost_is_spread_over_many_rows(fixed, seed):
    rng, each = random.Random(seed), fixed / 1000
    found = sizes(lambda count: (fixed + each * count) * rng.uniform(1, 1.3))
    assert all(1000 < size < 4000 for size in found[15:])


def test_bytes_bound_a_step_whatever_its_fixed_cost():
    assert max(sizes(lambda count: 1, row_bytes=CHUNK_BYTES // 100)) in (99, 100)


@pytest.mark.parametrize(("each", "most"), [(0.02, 4), (3, 2)])
def test_slow_rows_go_one_at_a_time_but_for_a_few_trials(each, most):
    found = sizes(lambda count: count * each, 1000)
    assert max(found) == most
    assert found.count(1) >= 995


def test_a_slow_first_call_is_not_taken_for_a_fixed_cost():
    delays = iter([2])
    found = sizes(lambda count: next(delays, 0) + count * 0.001)
    assert max(found) <= STEP_SECONDS / 0.001
    assert found[-1] >= 9
