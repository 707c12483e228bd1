"""Every op alone, and random chains of them, against the model, in every way of running."""

import random

import pytest

from mploader import Loader
from support import exact, plain, through_json
from support.battery import OPS, SOURCES, random_pipeline


def states_and_elements(loader):
    elements, states = [], [through_json(loader.state_dict())]
    for element in loader:
        elements.append(element)
        states.append(through_json(loader.state_dict()))
    return states, elements


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", OPS)
def test_op_matches_the_model_and_resumes_at_every_step(name, source, erratic_sizes):
    dataset, items = SOURCES[source]
    apply, expect = OPS[name](random.Random(source))
    dataset = apply(dataset)
    serial = list(dataset)
    assert serial
    if expect:
        assert plain(serial) == expect(items)
    assert dataset.cardinality() in (-2, len(serial))
    with Loader(dataset, 0) as inline, Loader(dataset, 2, start_method="fork") as pooled:
        for saver, resumer in [(inline, pooled), (pooled, inline)]:
            saver.set_epoch(0)
            states, elements = states_and_elements(saver)
            assert exact(elements) == exact(serial)
            for step, state in list(enumerate(states))[:: 1 if resumer is inline else 4]:
                resumer.load_state_dict(state)
                assert exact(list(resumer)) == exact(serial[step:]), step


@pytest.mark.seeds(100)
def test_random_pipeline(seed, erratic_sizes):
    rng = random.Random(seed)
    dataset, expected, names = random_pipeline(rng)
    if expected is not None:
        assert plain(list(dataset)) == expected, names
    with Loader(dataset, 0, seed=seed) as reference:
        epochs = [exact(list(reference))[1] for _ in range(2)]

    def loader():
        method = "forkserver" if rng.random() < 0.1 else "fork"
        memory = rng.choice([None, 1, "2kB", "1MB"])
        return Loader(
            dataset, rng.choice([0, 1, 2, 3, 5]), seed=seed, memory=memory, start_method=method
        )

    # One epoch in several stretches, each by a new loader that starts where the last one stopped.
    got, state = [], None
    for stop in [*sorted(rng.randint(0, len(epochs[0])) for _ in range(2)), None]:
        with loader() as current:
            if state:
                current.load_state_dict(state)
            elements = iter(current)
            while stop is not None and len(got) < stop:
                got.append(exact(next(elements)))
            state = through_json(current.state_dict())
            if stop is None:
                assert got + exact(list(elements))[1] == epochs[0], names
                assert exact(list(current))[1] == epochs[1], names
