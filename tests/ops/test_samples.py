"""`split`, `weighted_sample`, and padding for detection."""

import random

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Loader
from support import exact, read


def test_parts_are_disjoint_and_depend_on_their_own_seed_alone():
    parts = Dataset.range(1001).random_map(lambda x, rng: int(x)).split([0.7, 0.2, 0.1])
    members = [list(part) for part in parts]
    assert list(map(len, members)) == [701, 200, 100]
    assert sorted(x for part in members for x in part) == list(range(1001))
    with Loader(parts[2].shuffle(), 1, seed=5) as loader:
        assert sorted(loader) == sorted(loader) == sorted(members[2])
    assert list(Dataset.range(1001).split([701, 200, 100])[2]) == members[2]
    assert set(Dataset.range(1001).split([701, 200, 100], seed=1)[2]) != set(members[2])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda d: d.shuffle(reshuffle_each_iteration=False).map(int).split([5, 5]),
            "before shuffle",
        ),
        (lambda d: d.ignore_errors(replace=True).split([5, 5]), "before ignore_errors"),
        (lambda d: d.repeat(2).split([10, 10]), "before repeat"),
        (lambda d: d.weighted_sample([1] * 10).split([5, 5]), "before weighted_sample"),
        (lambda d: d.filter(bool).split([5, 4]), "makes this one a stream"),
        (lambda d: d.split([5, 4]), "add up to 9"),
        (lambda d: d.split([0.5, 0.4]), "add up to 0.9"),
        (lambda d: d.split([0.99, 0.01]), "too few"),
        (lambda d: d.shuffle().weighted_sample([1] * 10), "before shuffle"),
        (lambda d: d.weighted_sample([1, 2]), r"weights\[labels\]"),
        (lambda d: d.weighted_sample([-1] + [1] * 9), "not negative"),
    ],
)
def test_what_would_leak_or_lose_samples_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(Dataset.range(10))


def test_draws_follow_the_weights_cost_one_call_each_and_are_augmented_apart(calls):
    def noisy(x, rng):
        calls(x)
        return int(x), rng.random()

    drawn = Dataset.range(4).random_map(noisy).weighted_sample([0, 3, 1, 0], 4000)
    first = list(drawn)
    assert len(calls.values) == len(drawn) == len({noise for _, noise in first}) == 4000
    counts = np.bincount([x for x, _ in first], minlength=4)
    assert counts[0] == counts[3] == 0 and abs(counts[1] - 3000) < 100
    with Loader(drawn, 2) as loader:
        assert list(loader) == first != list(loader) and drawn[77] == first[77]
        with pytest.raises(CheckpointError, match="weighted_sample"):
            other = Dataset.range(4).random_map(noisy).weighted_sample([0, 2, 1, 0], 4000)
            Loader(other).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_padding_may_name_some_keys_and_empty_lists_take_their_shape(workers):
    full, empty = (
        {"boxes": [[1.5, 2, 3, 4]], "labels": [7], "id": 1},
        {"boxes": [], "labels": [], "id": 2},
    )
    rows = Dataset.from_source([full, empty, empty, empty])
    mixed, none = read(rows.padded_batch(2, {"boxes": [None, 4]}, {"labels": -1}), workers)
    assert exact(mixed) == exact(next(iter(rows.padded_batch(2, padding_values={"labels": -1}))))
    assert mixed["boxes"].tolist() == [[[1.5, 2, 3, 4]], [[0] * 4]] and mixed[
        "labels"
    ].tolist() == [[7], [-1]]
    assert [(each.shape, each.dtype) for each in none.values()] == [
        ((2, 0, 4), float),
        ((2, 0), int),
        ((2,), int),
    ]
    with pytest.raises(ValueError, match="its padding is given as"):
        list(rows.padded_batch(2, padding_values={"lables": -1}))


def test_a_function_may_seed_its_own_generator():
    own = random.Random(0)

    def seeded(x, rng):
        own.seed(int(rng.integers(2**31)))
        return own.random()

    values = list(Dataset.range(9).random_map(seeded))
    assert read(Dataset.range(9).random_map(seeded), 2) == values
    assert len(set(values)) == 9


def test_a_column_of_towns_does_not_decide_a_split():
    towns = ["London" if n % 3 == 0 else f"Town {n % 400}" for n in range(2000)]
    rows = [{"id": n, "town": town} for n, town in enumerate(towns)]
    train, test = Dataset.from_source(rows).split([0.8, 0.2])
    assert sorted(row["id"] for part in (train, test) for row in part) == [*range(2000)]
    assert 100 < sum(row["town"] == "London" for row in test) < 170
    # Several questions on one passage must not be on both sides.
    rows = [{"id": n, "passage": f"A passage of some length, number {n // 4}"} for n in range(400)]
    train, test = Dataset.from_source(rows).split([0.8, 0.2])
    assert not {row["passage"] for row in train} & {row["passage"] for row in test}
