"""Every op alone, and random chains of them, against the model, in every way of running."""

import random
from itertools import count, islice

import pytest

from mploader import CheckpointError, Dataset, Loader
from support import exact, plain, through_json
from support.battery import OPS, SOURCES, random_pipeline
from support.edits import reports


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
            saver.set_epoch(0)
            saver.skip(step := len(serial) // 2)
            resumer.load_state_dict(through_json(saver.state_dict()))
            assert exact(list(saver)) == exact(list(resumer)) == exact(serial[step:])


@pytest.mark.parametrize("name", OPS)
def test_op_is_exact_or_refused_after_an_edit_and_can_continue(name):
    def build(blocked=None, times=0, first=3, extra=lambda dataset: dataset):
        """Its filter lets `blocked` through so many times, as if it were edited during the run."""
        calls = count(1)
        numbers = Dataset.range(3, 24)
        numbers = numbers.filter(lambda x: x >= first and (x != blocked or next(calls) <= times))
        return OPS[name](random.Random(name))[0](extra(numbers))

    def run(dataset, steps=None, state=None, **options):
        with Loader(dataset, 0, **options) as loader:
            if state:
                loader.load_state_dict(state)
            return plain(list(islice(loader, steps))), through_json(loader.state_dict())

    step = len(run(build())[0]) // 2
    seen, state = run(build(), step)
    for blocked in range(10, 17, 2):
        if name == "from_generator" and run(build(blocked), step)[0] != seen:
            # Its filter is inside the generator, which is a source.
            with pytest.raises(CheckpointError, match="allow_changed=True"):
                run(build(blocked), 1, state, on_change="continue")
            continue
        with reports() as counts:
            rest = run(build(blocked), None, state, on_change="continue")[0]
        if counts:
            with pytest.raises(CheckpointError, match='on_change="continue"'):
                run(build(blocked), 1, state)
            continue
        edits = (run(build(blocked, times))[0] for times in range(3))
        # A row of `pack` may have been ended by the blocked sequence, which did not fit into it.
        assert seen + rest in edits or rest == run(build(first=blocked + 1))[0], blocked
    with reports() as counts:
        run(build(extra=lambda dataset: dataset.shuffle(1)), None, state, on_change="continue")
    assert counts or name == "from_generator"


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
