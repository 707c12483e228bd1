"""`Dataset.skip`, which may not follow a reshuffle, and `Loader.skip`, which passes over steps once."""

import random
from itertools import islice

import pytest

from mploader import Dataset, Loader
from support import plain, read, through_json
from support.battery import random_pipeline

NUMBERS = Dataset.range(20)
RESHUFFLED = {
    "shuffle": lambda: NUMBERS.shuffle(seed=1),
    "buffer": lambda: NUMBERS.shuffle(4).map(int).batch(2),
    "filter": lambda: NUMBERS.shuffle().filter(bool).enumerate(),
    "passes": lambda: NUMBERS.shuffle().repeat(2),
    "part of an endless one": lambda: NUMBERS.shuffle().repeat().filter(bool).take(30),
    "shuffled again, once": lambda: NUMBERS.shuffle().shuffle(reshuffle_each_iteration=False),
    "mixture": lambda: Dataset.sample_from_datasets([NUMBERS, NUMBERS]),
    "draws": lambda: NUMBERS.weighted_sample([1] * 20),
    "blocks": lambda: Dataset.from_text(__file__).shuffle_blocks(),
    "by size": lambda: NUMBERS.map(lambda n: [1] * int(n + 1)).batch_by_size(len, 40),
}


@pytest.mark.parametrize("name", RESHUFFLED)
def test_skip_after_a_reshuffle_is_refused_unless_it_is_meant(name):
    dataset = RESHUFFLED[name]()
    with pytest.raises(ValueError, match=r"split\(\).*Loader\.skip.*allow_reshuffled=True"):
        dataset.skip(3)
    assert plain(list(dataset.skip(3, allow_reshuffled=True))) == plain(list(dataset))[3:]


@pytest.mark.filterwarnings("error")
def test_what_leaves_out_the_same_elements_or_never_ends_is_allowed():
    shuffled = NUMBERS.shuffle()
    for fixed in [NUMBERS.shuffle(reshuffle_each_iteration=False), shuffled.cache()]:
        with Loader(fixed.skip(5), 0) as loader:
            assert list(loader) == list(loader) == list(fixed)[5:]
    for endless in [shuffled.repeat(), shuffled.repeat().filter(bool).batch(2)]:
        assert plain(list(endless.skip(5).take(3))) == plain(list(islice(endless, 5, 8)))
    assert len(shuffled.take(3)) == 3 and len(shuffled.skip(0)) == 20 and not len(shuffled.skip(-1))


def test_the_shards_of_a_reshuffle_are_disjoint_in_every_epoch():
    loaders = [Loader(Dataset.range(20).shuffle().shard(3, index), 0) for index in range(3)]
    for _ in range(3):
        assert sorted(x for loader in loaders for x in loader) == list(range(20))


def test_the_keyword_is_outside_the_fingerprint():
    states = [Loader(NUMBERS.skip(3, allow_reshuffled=x), 0).state_dict() for x in (False, True)]
    assert states[0] == states[1]


@pytest.mark.parametrize("seed", range(80))
def test_a_loader_skips_to_where_next_leads(seed, erratic_sizes):
    rng = random.Random(seed)
    dataset = random_pipeline(rng)[0] if seed % 2 else Dataset.range(rng.randint(1, 30)).shuffle()
    size = rng.choice([1, 2, 5])
    options = {"rank": rng.randrange(size), "world_size": size, "start_method": "fork"}
    options["remainder"] = rng.choice(["drop", "keep", "pad"])
    count = len(read(dataset, 0, **options))
    before = rng.choice([None, rng.randint(0, count)])
    left = count - (before or 0)
    steps = rng.choice(
        [rng.randint(0, left), max(0, left - 1), left, left + 2 * (before is not None)]
    )
    with Loader(dataset, 0, **options) as reading:
        elements = iter(reading)
        list(islice(elements, (before or 0) + steps))
        state, rest, following = reading.state_dict(), plain(list(elements)), plain(list(reading))
    with Loader(dataset, rng.choice([0, 0, 2]), **options) as loader:
        if before is not None:
            elements = iter(loader)
            list(islice(elements, before))
        loader.skip(first := min(steps, left) // 2)
        loader.skip(steps - first)
        skipped = through_json(loader.state_dict())
        # A stream has several positions for one place, according to where its chunks were cut.
        assert skipped == through_json(state) or not dataset._node.indexed
        assert plain(list(loader if before is None else elements)) == rest
        assert plain(list(loader)) == following
        loader.load_state_dict(skipped)
        assert plain(list(loader)) == (following if steps > left else rest)


def test_an_indexed_pipeline_runs_nothing_for_it(calls):
    with Loader(Dataset.range(10**15).map(calls).batch(2), 0, rank=1, world_size=2) as loader:
        loader.skip(10**12)
        elements = iter(loader)
        loader.skip(10**12)
        assert calls.values == []
        assert next(elements).tolist() == [8 * 10**12 + 2, 8 * 10**12 + 3]


@pytest.mark.parametrize("dataset", [NUMBERS, NUMBERS.filter(lambda _: True).lanes(2)])
def test_with_no_open_iterator_it_is_for_the_next_epoch(dataset):
    with Loader(dataset, 1) as loader:
        next(iter(loader))
        loader.skip(18)
        loader.set_epoch(1)
        assert list(loader) == [18, 19]
        held = iter(loader)
        next(held)
        loader.set_epoch(7)
        loader.skip(99)
        assert (loader.epoch, list(loader), len(list(loader))) == (7, [], 20)
        pytest.raises(ValueError, loader.skip, -1)


def test_an_error_in_a_skipped_stream_is_raised_and_moves_nothing():
    with Loader(Dataset.from_source("1x3").map(int).filter(bool), 0) as loader:
        pytest.raises(ValueError, loader.skip, 2)
        assert next(iter(loader)) == 1
