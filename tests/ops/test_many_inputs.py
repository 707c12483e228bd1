"""Mixtures and `interleave` over hundreds of inputs: their order, their resumes and their work."""

import itertools
import random

import pytest

from mploader import Dataset, Loader
from mploader.graph import Reader
from support import model, through_json


def stream(items):
    return Dataset.range(items.start, items.stop).filter(lambda _: True)


def ranges(rng, count):
    return [range(1000 * n, 1000 * n + rng.choice([0, 1, 2, 7, 40])) for n in range(count)]


def check_with_resumes(dataset, expected, rng):
    steps, states = set(rng.sample(range(len(expected)), 2)), {}
    with Loader(dataset, 0) as saver, Loader(dataset, 0) as resumer:
        found = []
        for step, element in enumerate(saver):
            found.append(element)
            if step in steps:
                states[step + 1] = through_json(saver.state_dict())
        assert found == expected
        for step, state in states.items():
            resumer.load_state_dict(state)
            assert list(resumer) == expected[step:]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.seeds(2)
def test_choices_among_many_inputs_that_run_out(indexed, seed):
    rng = random.Random(seed)
    inputs = ranges(rng, 150)
    choices = [rng.randrange(len(inputs)) for _ in range(3000)]
    datasets = [Dataset.range(r.start, r.stop) if indexed else stream(r) for r in inputs]
    mixed = Dataset.choose_from_datasets(datasets, Dataset.from_tensor_slices(choices), False)
    check_with_resumes(mixed, model.choose(inputs, choices, False), rng)


@pytest.mark.parametrize(("cycle", "block"), [(70, 1), (33, 3), (500, 2)])
def test_a_long_cycle(cycle, block):
    rng = random.Random(cycle)
    inputs = ranges(rng, 200)
    dataset = Dataset.range(len(inputs)).interleave(lambda n: list(inputs[n]), cycle, block)
    check_with_resumes(dataset, model.interleave(inputs, cycle, block), rng)


def test_elements_that_are_ready_do_not_wait_for_an_input_that_gives_none():
    barren = Dataset.range(10).repeat().filter(lambda _: False)
    choices = Dataset.from_tensor_slices([0, 0, 0, 1])
    mixed = Dataset.choose_from_datasets([stream(range(9)), barren], choices)
    assert list(itertools.islice(mixed, 3)) == [0, 1, 2]


@pytest.mark.parametrize("op", ["sample", "interleave"])
def test_a_step_touches_only_the_inputs_that_it_takes_from(op, monkeypatch):
    count, takes, take = 300, itertools.count(), Reader.take
    if op == "sample":
        mixed = Dataset.sample_from_datasets([stream(range(10))] * count)
    else:
        mixed = Dataset.range(count).interleave(lambda _: list(range(10)), count)
    monkeypatch.setattr(Reader, "take", lambda *args: (next(takes), take(*args))[1])
    assert len(list(mixed)) == 10 * count
    assert next(takes) < 5 * 10 * count
