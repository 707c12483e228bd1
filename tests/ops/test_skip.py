"""`Dataset.skip`, which may not follow a reshuffle, and `Loader.skip`, which passes over steps once."""

import io
import random
import sys
from itertools import count, islice

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader.runtime import skipping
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


def noisy(number, generator):
    return number + generator.random() + random.random()


def stream(stop=120):
    return Dataset.range(stop).filter(lambda x: x % 7).random_map(noisy).shuffle(5)


def mixed():
    parts = [Dataset.range(n, n + 30).filter(bool).repeat(2) for n in (0, 100)]
    return Dataset.sample_from_datasets(parts, [3, 1])


def packed():
    rows = Dataset.range(150).map(lambda n: np.full(1 + n % 5, n)).shuffle(4)
    return rows.pack(8, mode="concatenate")


ENDINGS = {
    "maps": lambda fn: stream().map(fn).random_map(noisy),
    "maps before a batch": lambda fn: stream().random_map(noisy).map(fn).batch(3),
    "threads and batched": lambda fn: stream().map(fn, threads=2).map(fn, batched=True),
    "counting ops": lambda fn: stream(20).map(fn).repeat(4).enumerate().take(55),
    "an indexed input": lambda fn: Dataset.zip(stream(), Dataset.range(999).map(fn).batch(2)),
    "one after another": lambda fn: NUMBERS.map(fn).concatenate(stream().map(fn)),
    "inside an expansion": lambda fn: NUMBERS.flat_map(lambda n: range(n)).map(fn),
    "a mixture": lambda fn: mixed().map(fn),
    "in lanes": lambda fn: packed().batch(2).map(fn).lanes(2),
    "after lanes": lambda fn: mixed().lanes(3).map(fn).take(70),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_maps_are_left_out_and_nothing_else_differs(ending, calls, monkeypatch):
    monkeypatch.setattr(skipping, "NEGLIGIBLE_SECONDS", np.inf)
    dataset = ENDINGS[ending](calls)
    for workers, rank, size in [(0, 0, 1), (2, 0, 1), (0, 1, 2), (1, 2, 4)]:
        remainder = "keep" if "lanes" in ending else "pad"
        options = {"rank": rank, "world_size": size, "remainder": remainder, "start_method": "fork"}
        with Loader(dataset, 0, **options) as reading:
            steps = [(plain(x), reading.state_dict(), reading.stats().mixtures) for x in reading]
        calls.path.write_text("")
        with Loader(dataset, workers, **options) as loader:
            loader.skip(3)
            assert (calls.values, loader.stats().elements) == ([], 0)
            assert (loader.state_dict(), loader.stats().mixtures) == steps[2][1:]
            assert plain(next(elements := iter(loader))) == steps[3][0]
            calls.path.write_text("")
            loader.skip(len(steps) - 6)
            assert workers or "threads" in ending or not calls.values  # Those were reading ahead.
            assert (loader.state_dict(), loader.stats().mixtures) == steps[-3][1:]
            assert plain(list(elements)) == [step[0] for step in steps[-2:]]


def refuse_nine(number):
    return 10 // int(number != 9) * int(number)


@pytest.mark.parametrize("workers", [0, 1])
def test_maps_that_decide_which_elements_come_are_run(workers):
    numbers = NUMBERS.filter(bool).map(refuse_nine)
    for dataset in [numbers.ignore_errors(), numbers.ignore_errors().filter(lambda x: x != 20)]:
        with Loader(dataset.map(int), workers, start_method="fork") as loader:
            loader.skip(12)
            assert list(loader) == list(dataset)[12:]


@pytest.mark.parametrize("negligible", [0, np.inf])
def test_it_steps_over_an_element_that_the_last_map_fails_on(negligible, monkeypatch):
    monkeypatch.setattr(skipping, "NEGLIGIBLE_SECONDS", negligible)
    with Loader(NUMBERS.filter(bool).map(refuse_nine), 0) as loader:
        assert list(islice(elements := iter(loader), 7))[-1] == 70
        loader.skip(2)
        assert next(elements) == 100


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_is_not_called_again_and_skipped_elements_are_not_converted(workers, calls):
    def drain():
        yield from range(calls(5000))

    with Loader(Dataset.from_generator(drain).map(abs), workers, output="torch") as loader:
        output, converted = loader._session.settings.output, []
        output.prepare = lambda number: converted.append(number) or number
        loader.skip(30)
        assert next(elements := iter(loader)) == 30 == min(converted)
        loader.skip(4900)
        assert list(elements) == list(range(4931, 5000))
    assert calls.values == [5000] and 4930 not in converted * (not workers)


def test_a_short_skip_does_not_fill_the_buffers_again(calls, monkeypatch):
    monkeypatch.setattr(skipping, "NEGLIGIBLE_SECONDS", 0)
    dataset = Dataset.range(300).map(calls).filter(bool).shuffle(200).map(int)
    expected = list(dataset)
    calls.path.write_text("")
    with Loader(dataset, 0) as loader:
        next(elements := iter(loader))
        loader.skip(3)
        assert list(elements) == expected[4:]
    assert len(calls.values) == len(set(calls.values))


@pytest.mark.parametrize("is_open", [False, True])
def test_after_ctrl_c_the_loader_is_where_it_was(is_open, monkeypatch):
    advance, chunks = skipping.StreamSkip.advance, count()

    def interrupted(skip, steps):
        advance(skip, steps)
        if steps and next(chunks) == 1:
            raise KeyboardInterrupt

    parts = [Dataset.range(n, n + 9).filter(bool).repeat() for n in (0, 100)]
    dataset = Dataset.sample_from_datasets(parts).take(3000).map(int)
    with Loader(dataset, 1, start_method="fork") as loader:
        elements = iter(loader) if is_open else loader
        first = [next(elements)] if is_open else []
        before = loader.state_dict(), loader.stats().mixtures
        monkeypatch.setattr(skipping.StreamSkip, "advance", interrupted)
        pytest.raises(KeyboardInterrupt, loader.skip, 2900)
        assert (loader.state_dict(), loader.stats().mixtures) == before
        loader.skip(2900)
        assert list(elements) == list(dataset)[len(first) + 2900 :]
        assert sum(each["elements"] for each in loader.stats().mixtures) == 3000


def test_a_value_that_is_changed_after_a_skip_reaches_the_workers():
    factor = [1]
    with Loader(
        NUMBERS.filter(bool).map(lambda x: x * factor[0]), 1, start_method="fork"
    ) as loader:
        loader.skip(17)
        factor[0] = 2
        assert list(loader) == [36, 38]


def test_progress_is_shown_by_the_first_rank_once_it_takes_long(capsys, monkeypatch):
    def said(**options):
        with Loader(Dataset.range(9000).filter(bool), 0, remainder="keep", **options) as loader:
            loader.skip(4000)
        return capsys.readouterr().err

    monkeypatch.setattr(skipping, "QUIET_SECONDS", np.inf)
    assert not said()
    monkeypatch.setattr(skipping, "QUIET_SECONDS", 0)
    first, *_, last = said().splitlines()
    assert first.startswith("mploader: skipping: ") and "of 4,000 steps" in first
    assert last.startswith("mploader: skipped 4,000 steps in ")
    assert not said(rank=1, world_size=2)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    said()
    assert "of 4,000 steps" in terminal.getvalue() and "\x1b[" in terminal.getvalue()
