"""What a resume may change: weights that it has not reached, and the size of the final batch."""

import re
from collections import Counter
from functools import reduce
from itertools import islice

import pytest

from mploader import CheckpointError, Dataset, Loader, merge_states
from support import exact, plain, through_json

KINDS = {
    "endless": lambda d: d.repeat(),
    "finite": lambda d: d,
    "streams": lambda d: d.filter(lambda _: True).repeat(),
}


def source(letter, kind):
    names = Dataset.range(9000).map(lambda n: f"{letter}{n}")
    return KINDS[kind](names.shuffle().random_map(lambda name, rng: f"{name} {rng.integers(99)}"))


def mixture(weights, kind="endless", letters="abc"):
    count = len(weights[0] if isinstance(weights, dict) else weights)
    return Dataset.sample_from_datasets(
        [source(letter, kind) for letter in letters[:count]], weights
    )


def state_after(dataset, steps, **options):
    loader = Loader(dataset, 0, **options)
    return list(islice(loader, steps)), through_json(loader.state_dict())


def resumed(dataset, state, steps, workers=0, **options):
    with Loader(dataset, workers, **options) as loader:
        loader.load_state_dict(state)
        return list(islice(loader, steps))


@pytest.mark.parametrize("kind", KINDS)
def test_phases_have_their_shares_and_no_source_skips_or_repeats(kind):
    drawn = list(mixture({0: [1, 0, 1], 5000: [0, 1, 3], 9001: [1, 0, 0]}, kind).take(10_000))
    shares = [
        Counter(name[0] for name in part) for part in (drawn[:5000], drawn[5000:9001], drawn[9001:])
    ]
    assert [sorted(each) for each in shares] == [["a", "c"], ["b", "c"], ["a"]]
    assert 2400 < shares[0]["a"] < 2600 and 900 < shares[1]["b"] < 1100
    alone = list(mixture([1, 0, 1], kind).take(12_000))
    for letter in "ac":
        own = [name for name in drawn if name[0] == letter]
        assert own == [name for name in alone if name[0] == letter][: len(own)]
    assert len({name.split()[0] for name in drawn}) == len(drawn)
    assert state_after(mixture({0: [1, 2]}, kind), 9) == state_after(mixture([1, 2], kind), 9)


@pytest.mark.parametrize("kind", ["finite", "streams"])
def test_it_ends_with_the_datasets_that_are_still_drawn(kind):
    short = Dataset.range(5) if kind == "finite" else Dataset.range(5).filter(lambda _: True)
    mixed = Dataset.sample_from_datasets(
        [Dataset.from_tensors(9).repeat(), short], {0: [1, 0], 2: [0, 1]}
    )
    assert plain(list(mixed)) == [9, 9, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("old", [[2, 1], {0: [2, 1], 7: [1, 1], 900: [0, 1]}])
def test_a_state_stays_valid_up_to_the_very_draw_that_it_has_reached(kind, old):
    finish = lambda mixed: mixed.repeat().random_map(lambda x, rng: f"{x} {rng.random()}").batch(4)
    past = {
        first: [*w, 0]
        for first, w in (old if isinstance(old, dict) else {0: old}).items()
        if first < 40
    }
    before, state = state_after(finish(mixture(old, kind)), 10)
    new = finish(mixture(past | {40: [1, 1, 5]}, kind))
    assert exact(before + resumed(new, state, 30, workers=1)) == exact(list(new.take(40)))
    with pytest.raises(CheckpointError, match=r"differ from draw 39 on, .* made 40 draws"):
        resumed(finish(mixture(past | {39: [1, 1, 5]}, kind)), state, 1)


@pytest.mark.parametrize(
    "finish",
    [
        lambda d: d.shuffle(50),
        lambda d: d.map(lambda name: list(name.encode())).pack(64, mode="best_fit", window=30),
        lambda d: d.batch_by_size(len, 40, window=30, collate=list),
    ],
)
def test_draws_that_an_op_holds_count_as_reached(finish):
    before, state = state_after(finish(mixture([1, 1])), 5)
    changed = lambda first: finish(mixture({0: [1, 1], first: [1, 9]}))
    with pytest.raises(CheckpointError, match="from draw 25 on") as caught:
        resumed(changed(25), state, 1)
    first = int(re.search(r"from draw (\d+) or later", str(caught.value))[1])
    assert first < 100
    assert exact(before + resumed(changed(first), state, 20)) == exact(
        list(changed(first).take(25))
    )


def test_late_datasets_may_change_until_they_are_reached():
    schedule = {0: [1, 0], 20: [1, 1]}
    other = Dataset.sample_from_datasets(
        [source("a", "streams"), Dataset.range(5).repeat()], schedule
    )
    for steps in (20, 30):
        before, state = state_after(mixture(schedule, "streams"), steps)
        for new in (other, mixture([1], "streams")):
            if steps == 20:
                assert before + resumed(new, state, 20) == list(new.take(40))
            else:
                with pytest.raises(CheckpointError, match="from draw 20 on"):
                    resumed(new, state, 1)


def test_an_appended_dataset_of_another_kind_is_refused_with_advice():
    _, state = state_after(mixture([1]), 5)
    with pytest.raises(CheckpointError, match="give a schedule"):
        resumed(mixture([2]), state, 1)
    new = Dataset.sample_from_datasets(
        [source("a", "endless"), Dataset.range(9)], {0: [1, 0], 9: [1, 1]}
    )
    with pytest.raises(CheckpointError, match=r"repeat\(\) makes it endless"):
        resumed(new, state, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_draws_are_counted_over_all_lanes(kind):
    build = lambda weights: mixture(weights, kind).filter(bool).lanes(4)
    new = build({0: [1, 0], 42: [0, 1]})
    assert [name[0] for name in new.take(60)] == ["a"] * 42 + ["b"] * 18
    ranks = [{"rank": rank, "world_size": 2, "remainder": "keep"} for rank in range(2)]
    state = merge_states(state_after(build([1]), 21, **rank)[1] for rank in ranks)
    assert resumed(new, state, 18, workers=1) == list(new.take(60))[42:]
    with pytest.raises(CheckpointError, match="made 42 draws"):
        resumed(build({0: [1, 0], 41: [0, 1]}), state, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_draw_that_a_refusal_names_will_do_on_every_rank(kind):
    def build(weights):
        rows = mixture(weights, kind).filter(bool).map(lambda name: [1] * (int(name[-1]) ** 2 + 1))
        return rows.pack(64, mode="concatenate").lanes(4)

    def refusal(first, state, rank):
        try:
            resumed(build({0: [1, 0], first: [1, 1]}), state, 0, **rank)
        except CheckpointError as error:
            return str(error)

    def named(text):
        return int(re.search(r"from draw (\d+) or later", text)[1])

    ranks = [{"rank": rank, "world_size": 4, "remainder": "keep"} for rank in range(4)]
    parts = [state_after(build([1]), 10, **rank)[1] for rank in ranks]
    whole = merge_states(parts)
    (text,) = {refusal(1, whole, rank) for rank in [*ranks, {}]}
    assert not any(refusal(named(text), whole, rank) for rank in ranks)
    own = [refusal(1, *each) for each in zip(parts, ranks, strict=True)]
    assert all("only the 1 of the 4 lanes" in each for each in own) and "only" not in text
    assert min(map(named, own)) < max(map(named, own)) == named(text)


@pytest.mark.parametrize(
    "weights", [{}, {5: [1]}, {0: [1], -1: [1]}, {0: [0]}, {0: [1], 3: [1, 1]}, {0: 1}]
)
def test_a_wrong_schedule_is_refused(weights):
    with pytest.raises((TypeError, ValueError), match=r"schedule|weights"):
        Dataset.sample_from_datasets([Dataset.range(3)], weights)


@pytest.mark.parametrize(
    "build",
    [
        lambda size: Dataset.range(99).shuffle().batch(size),
        lambda size: Dataset.range(99).filter(bool).shuffle(9).padded_batch(size),
        lambda size: Dataset.range(99).batch(3).unbatch().batch(size, collate=list),
        lambda size: Dataset.range(99).filter(bool).batch(size).lanes(3),
        # So many ops that the state's outline leaves out the middle ones.
        lambda size: reduce(Dataset.skip, [1] * 40, Dataset.range(99)).batch(size),
    ],
)
def test_a_state_resumes_under_another_size_of_the_final_batch(build):
    before, state = state_after(build(4), 6)
    after = resumed(build(6), state, None, workers=1)
    assert len(after[0]) == 6
    flat = lambda batches: [int(n) for batch in batches for n in batch]
    assert sorted(flat(before + after)) == sorted(flat(build(4)))


def test_a_size_that_cannot_start_there_is_refused_with_those_that_can():
    _, state = state_after(Dataset.range(99).batch(4), 6)
    with pytest.raises(
        CheckpointError, match=r"after 24 elements.*would do include 2, 3, 4, 6, 8, 12"
    ):
        resumed(Dataset.range(99).batch(5), state, 1)
    with pytest.raises(CheckpointError, match="different pipeline"):
        resumed(Dataset.range(98).batch(6), state, 1)
