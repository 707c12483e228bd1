"""Random streams never repeat each other, and orders are as random as they should be."""

import collections
import itertools
import random
from random import random as bound_random

import numpy as np
import pytest
from scipy import stats

from mploader import Dataset, Loader
from mploader.order import hashing
from support import read

UNLIKELY = 1e-4


def draw(*element_and_rng):
    return int(element_and_rng[-1].integers(2**62))


def test_no_two_elements_passes_epochs_seeds_or_ops_share_a_stream():
    base = Dataset.range(6).random_map(draw)
    dataset = base.repeat(2).repeat(2).concatenate(base).concatenate(base.filter(bool).repeat(2))
    dataset = dataset.concatenate(base.flat_map(lambda _: Dataset.range(2).random_map(draw)))
    for more in [base.flat_map(lambda x: [x, x]), base.batch(2).unbatch(), base.cache().repeat(2)]:
        dataset = dataset.concatenate(more.random_map(draw))
    dataset = Dataset.zip(dataset, dataset.random_map(draw)).flat_map(lambda *pair: pair)
    draws = []
    for seed in range(3):
        with Loader(dataset, 0, seed=seed) as loader:
            draws += [*loader, *loader, *loader]
    assert len(set(draws)) == len(draws) > 1000


def test_an_order_does_not_depend_on_what_comes_after_it():
    shuffled = Dataset.range(40).shuffle()
    assert list(shuffled.repeat().shuffle(1).batch(4).unbatch().take(40)) == list(shuffled)
    assert all(a == b for a, b in Dataset.zip(shuffled.map(int), shuffled.map(float)))
    assert not all(a == b for a, b in Dataset.zip(shuffled, Dataset.range(40).shuffle()))


def test_generators_can_spawn():
    draws = Dataset.range(3).random_map(lambda _, rng: [child.random() for child in rng.spawn(2)])
    assert len({value for pair in draws for value in pair}) == 6
    assert list(draws) == list(draws)


def global_draws(_):
    return random.random(), bound_random(), np.random.random()


def test_seed_globals_is_reproducible_and_leaves_the_caller_alone():
    dataset = Dataset.range(50).map(global_draws, seed_globals=True)
    before = random.getstate(), np.random.get_state()[1].tolist()
    serial = list(dataset)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert read(dataset, 2) == serial
    assert len({value for row in serial for value in row}) == 150


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_global_generators_in_workers_do_not_repeat_each_other(method):
    own = random.random
    dataset = Dataset.range(60).map(lambda x: (*global_draws(x), own())).sleep(3000)
    assert len({value for row in read(dataset, 3, start_method=method) for value in row}) == 240


@pytest.mark.parametrize("length", [1, 2, 255, 256, 257, 1000, 4096, 65_537])
def test_permute_is_a_permutation(length):
    order = hashing.permute(np.arange(length), length, 5)
    assert np.array_equal(np.sort(order), np.arange(length))
    assert np.array_equal(
        hashing.permute(np.arange(length), length, np.full(length, 5, np.uint64)), order
    )


@pytest.mark.parametrize("buffer_size", [None, 4])
def test_all_orders_of_a_few_elements_are_equally_likely(buffer_size):
    passes = Dataset.range(4).shuffle(buffer_size).repeat(2400).batch(4)
    counts = collections.Counter(tuple(order) for order in passes)
    assert (
        stats.chisquare([counts[order] for order in itertools.permutations(range(4))]).pvalue
        > UNLIKELY
    )


@pytest.mark.parametrize("length", [300, 1001])
def test_places_and_distances_in_a_full_shuffle_are_uniform(length):
    orders = next(iter(Dataset.range(length).shuffle().batch(length).repeat().batch(3000)))
    assert stats.chisquare(np.bincount(orders[:, 7] * 30 // length)).pvalue > UNLIKELY
    for gap in (1, 17, 18, 32):
        distances = (orders[:, gap:] - orders[:, :-gap]) % length
        assert stats.chisquare(np.bincount(distances[:, ::40].ravel())[1:]).pvalue > UNLIKELY


def test_a_huge_shuffle_needs_no_memory_and_is_uniform():
    values = np.array(list(Dataset.range(10**15).shuffle().take(5000))) / 10**15
    assert stats.kstest(values, "uniform").pvalue > UNLIKELY
    assert stats.pearsonr(values[1:], values[:-1]).pvalue > UNLIKELY


def test_a_buffer_holds_nothing_for_more_than_four_times_its_size():
    order = np.array(list(Dataset.range(20_000).shuffle(100)))
    delay = (np.arange(len(order)) - order)[:-100]
    assert np.array_equal(np.sort(order), np.arange(20_000))
    assert -100 < delay.min() < -90 and 200 < delay.max() <= 400


def test_the_weighted_mix_has_its_proportions_and_no_pattern():
    weights = np.array([0.6, 0.3, 0.0, 0.099, 0.001])
    sources = [Dataset.from_tensors(index).repeat() for index in range(5)]
    mix = Dataset.sample_from_datasets(sources, weights)
    for start in (0, 10**12):
        drawn = next(iter(mix.skip(start).batch(50_000)))
        counts = np.bincount(drawn, minlength=5)
        assert counts[2] == 0
        assert stats.chisquare(counts[weights > 0], 50_000 * weights[weights > 0]).pvalue > UNLIKELY
        pairs = stats.contingency.crosstab(
            np.minimum(drawn[1:], 3), np.minimum(drawn[:-1], 3)
        ).count
        assert stats.chi2_contingency(pairs).pvalue > UNLIKELY


@pytest.mark.parametrize("stream", [False, True])
def test_a_mix_gives_every_element_once_and_in_order(stream):
    inputs = [Dataset.range(9000), Dataset.range(-1, -300, -1)]
    drawn = list(
        Dataset.sample_from_datasets([d.filter(lambda _: True) if stream else d for d in inputs])
    )
    assert [x for x in drawn if x >= 0] == list(range(9000))
    assert [x for x in drawn if x < 0] == list(range(-1, -300, -1))


def test_a_repeat_inside_an_exchange_counts_towards_the_passes_of_one_outside():
    dataset = Dataset.range(9).repeat(2).filter(bool).shuffle(5).repeat(3)
    assert read(dataset, 2) == list(dataset)
