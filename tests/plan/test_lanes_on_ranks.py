"""Lanes on several ranks, which run one after another here: their order, and their states."""

import math
import os
import random
import signal
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Error, Loader
from mploader.checkpoint.lane_states import merge_states
from support import model, plain, through_json
from support.battery import OPS
from support.edits import TOKEN_OPS, lost_records, reports, tokens_of
from support.ranks import on_rank
from support.shards import number, source, write_shards

ENDLESS = Dataset.range(50).filter(lambda x: x % 7).repeat().batch(2).lanes(6)
FINITE = Dataset.range(50).filter(lambda x: x % 6 or x < 13).lanes(6)


def random_lanes(rng, folder):
    """An endless pipeline with lanes whose elements all differ, and the number of its lanes."""
    suffix, count = rng.choice(["txt", "txt.gz", "tar", "parquet"]), rng.choice([2, 4, 6, 12])
    files = source(suffix)(write_shards(folder, suffix, rng.choice([2, 13]), rows=40))
    files = files.shuffle_blocks(3) if rng.random() < 0.7 else files
    while True:
        dataset = rng.choice([files.map(number), Dataset.range(300).shuffle().filter(bool)])
        for name in rng.choices(
            [name for name in OPS if name != "from_generator"], k=rng.randint(1, 4)
        ):
            dataset = OPS[name](rng)[0](dataset)
        dataset = dataset.concatenate(Dataset.range(12)).repeat()
        with suppress(ValueError):
            return dataset.lanes(count).random_map(lambda x, draws: (int(x), draws.random())), count


@pytest.mark.seeds(40)
def test_the_global_stream_survives_kills_and_resumes_at_any_size(seed, tmp_path, erratic_sizes):
    rng = random.Random(seed)
    dataset, count = random_lanes(rng, tmp_path)
    whole, done, state = list(islice(dataset, 200)), 0, None
    for size in rng.choices([1, 2, 3, 4, 5, 6], k=3):
        steps, ranks, states = rng.randint(0, 11), [], []
        for rank in range(size):
            workers = rng.choice([0, 0, 0, 1, 2, 3])
            with Loader(
                dataset, workers, rank=rank, world_size=size, start_method="fork"
            ) as loader:
                if state:
                    loader.load_state_dict(state)
                elements = iter(loader)
                ranks.append(list(islice(elements, steps // 2)))
                if workers and rng.random() < 0.7:
                    os.kill(rng.choice(loader.worker_pids), signal.SIGKILL)
                elif workers:
                    loader.resize(rng.choice([0, 4]))
                ranks[-1] += islice(elements, steps - steps // 2)
                states.append(through_json(loader.state_dict()))
        turn = done % math.gcd(count, size)
        for step in map(list, zip(*ranks)):
            expected, done = whole[done : done + size], done + size
            assert sorted(step) == sorted(expected) and (turn or step == expected)
        state = merge_states(rng.sample(states, size))


@pytest.mark.seeds(10)
def test_an_edit_at_a_resume_repeats_nothing_and_loses_nothing_unreported(
    seed, tmp_path, erratic_sizes
):
    rng = random.Random(seed)
    suffix, count = rng.choice(["txt", "txt.gz", "tar"]), rng.choice([2, 4, 6])
    files = source(suffix)(write_shards(tmp_path, suffix, 5, rows=30)).shuffle_blocks(2).map(number)
    parts = [files, Dataset.range(150, 240).shuffle()]
    names = rng.choices([name for name in TOKEN_OPS if name != "cache"], k=rng.randint(1, 3))

    def build(blocked, sizes):
        kept = [part.filter(lambda x: x not in blocked).map(tokens_of) for part in parts]
        dataset = Dataset.sample_from_datasets([kept[0].shuffle(sizes[0]), kept[1]], [2, 1])
        for name, size in zip(names, sizes[1:]):
            dataset = TOKEN_OPS[name](dataset, size)
        return dataset.lanes(count)

    def stretch(dataset, state, size, steps, on_change):
        """The tokens of all ranks, their state, and the loss that each set of lanes has reported."""
        tokens, states, reported = [], [], {}
        for rank in range(size):
            options = {
                "rank": rank,
                "world_size": size,
                "remainder": "keep",
                "on_change": on_change,
            }
            workers = rng.choice([0] * 9 + [2, 3])
            with (
                reports() as counts,
                Loader(dataset, workers, start_method="fork", **options) as own,
            ):
                if state:
                    own.load_state_dict(state)
                for element in islice(own, steps) if own.epoch == 0 else ():
                    tokens += element.tolist()
                states.append(through_json(own.state_dict()))
            assert reported.setdefault(rank % math.gcd(count, size), counts) == counts
        return tokens, merge_states(states), sum(map(sum, reported.values()))

    got, state, reported, unblocked = [], None, 0, set(range(240))
    sizes = [rng.randint(2, 4) for _ in range(4)]
    for steps in [rng.randint(1, 2), rng.randint(1, 2), None]:
        blocked = set(rng.sample(range(240), rng.choice([0, 2, 30])))
        sizes[rng.randrange(4)] += rng.random() < 0.3
        edited = build(blocked, sizes), state, rng.choice([1, 2, 3, 4]), steps
        tokens, later, loss = stretch(*edited, "continue")
        with suppress(CheckpointError):
            assert stretch(*edited, "refuse")[::2] == (tokens, 0), names
        got, state, reported, unblocked = got + tokens, later, reported + loss, unblocked - blocked
    assert len(lost_records(got, unblocked)) <= reported, names


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 9])
def test_keep_gives_every_element_once_across_a_resume_at_any_step(size):
    for steps in range(0, 50 // size + 2, 2):
        first = [on_rank(FINITE, rank, size, limit=steps) for rank in range(size)]
        state = merge_states(state for _, state in first)
        got = [x for taken, _ in first for x, _ in taken]
        for rank in range(4):
            with Loader(FINITE, 0, rank=rank, world_size=4, remainder="keep") as loader:
                loader.load_state_dict(state)
                got += list(loader) if loader.epoch == 0 else []
        assert sorted(got) == sorted(FINITE), steps


@pytest.mark.parametrize("remainder", ["drop", "keep", "pad"])
@pytest.mark.parametrize("size", [2, 4, 5])
def test_take_counts_over_all_ranks_and_resumes(size, remainder):
    dataset = ENDLESS.take(31).map(np.negative).take(23)
    whole = plain(list(dataset))
    assert len(whole) == 23
    for rank in range(size):
        expected = model.rank_share(whole, rank, size, remainder)
        assert on_rank(dataset, rank, size, remainder)[0] == expected
        _, state = on_rank(dataset, rank, size, remainder, limit=len(expected) - 1)
        assert on_rank(dataset, rank, size, remainder, state=state)[0] == expected[-1:]
    state = merge_states(on_rank(dataset, rank, 3, limit=1)[1] for rank in range(3))
    ranks = [on_rank(dataset, rank, size, remainder, state=state)[0] for rank in range(size)]
    got = [element for steps in ranks for element, padding in steps if not padding]
    assert sorted(got) == sorted(whole[3 : 3 + 20 // size * size if remainder == "drop" else None])
    assert remainder == "keep" or len(set(map(len, ranks))) == 1


def test_a_rank_opens_no_other_lanes(calls):
    on_rank(Dataset.range(60).filter(lambda x: calls(x) >= 0).batch(2).lanes(6), 1, 3, workers=2)
    assert sorted(set(calls.values)) == list(range(1, 60, 3))


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_a_lane_that_ends_is_an_error_where_ranks_cannot_talk(remainder):
    assert len(on_rank(FINITE, 0, 2, remainder, limit=9)[0]) == 9
    with pytest.raises(Error, match=r'lane 0 has ended.*distributed=True.*remainder="keep"'):
        on_rank(FINITE, 0, 2, remainder)
    # Here every rank runs every lane, and so can tell.
    assert on_rank(FINITE, 4, 5, remainder)[0] == model.rank_share(list(FINITE), 4, 5, remainder)


def test_take_is_an_error_where_a_lane_ends_before_it():
    with pytest.raises(Error, match=r"lane 0 has ended.*take"):
        on_rank(FINITE.take(30), 0, 2)


def test_only_the_lanes_entries_differ_between_ranks_and_steps():
    states = [on_rank(ENDLESS, rank, 3, limit=steps)[1] for rank in range(3) for steps in (0, 5)]
    shared = [{k: v for k, v in state.items() if not k.startswith("lane ")} for state in states]
    assert all(each == shared[0] for each in shared)
    assert [key for key in states[2] if key not in shared[0]] == ["lane 1", "lane 4"]
    assert type(states[3]["lane 4"]) is str


def test_states_that_do_not_fit_are_refused():
    first, second = (on_rank(ENDLESS, rank, 2, limit=3)[1] for rank in range(2))
    with pytest.raises(CheckpointError, match=r"lacks 3 of the 6 lanes \(1, 3, 5\).*gather=True"):
        on_rank(ENDLESS, 1, 2, state=first)
    for states, said in [
        ([first], "states of all ranks"),
        ([first, on_rank(ENDLESS, 1, 2, limit=4)[1]], "different steps"),
        ([first, on_rank(FINITE, 1, 2, limit=3)[1]], "different pipelines"),
        ([first, second | {"lane 1": second["lane 3"]}], "lane 1 is not its own"),
        ([first, second | {"lane 1": 7}], "damaged"),
    ]:
        with pytest.raises(CheckpointError, match=said):
            merge_states(states)
    without = Dataset.range(50).filter(bool).repeat().batch(2)
    for dataset, state in [(without, first), (ENDLESS, on_rank(without, 0, 1, limit=1)[1])]:
        with pytest.raises(CheckpointError, match="different pipeline"):
            on_rank(dataset, 0, 2, state=state)
    with pytest.raises(Error, match="merge_states"):
        Loader(ENDLESS, 0, world_size=2).state_dict(gather=True)


def test_states_without_lanes_merge_to_the_one_that_all_have():
    states = [on_rank(Dataset.range(9), rank, 2, limit=2)[1] for rank in range(2)]
    assert merge_states(states) == states[0] == states[1]
