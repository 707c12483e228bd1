"""Saving and loading. The battery resumes every op at every step; here is the rest."""

import json
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest

import mploader
from mploader import CheckpointError, Dataset, Loader
from mploader.checkpoint.replay.record import unwrapped
from mploader.runtime.session import Session
from support import exact, fields_of, python, read, script, through_json

PIPELINE = """
from mploader import Dataset
files = Dataset.range(40).shuffle().interleave(lambda x: range(x * 500, x * 500 + 300))
dataset = files.shuffle(700).random_map(lambda x, rng: int(x + rng.integers(9))).batch(50)
"""


def usual():
    namespace = {}
    exec(PIPELINE, namespace)
    return namespace["dataset"]


def state_after(dataset, steps, workers=0, **options):
    with Loader(dataset, workers, **options) as loader:
        assert len(list(islice(loader, steps))) == steps
        return through_json(loader.state_dict())


def test_resuming_in_a_new_process_with_another_count(tmp_path):
    with Loader(usual(), 0) as loader:
        epochs = [[int(batch.sum()) for batch in loader] for _ in range(2)]
    steps = [0, 1, 57, 130, 235, 240]
    states = [state_after(usual(), step, workers=2) for step in steps]
    assert max(len(json.dumps(state)) for state in states) < 4000
    source = """
import json, sys
from mploader import Loader
with Loader(dataset, 3) as loader:
    for state in json.load(sys.stdin):
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        print(json.dumps([[int(batch.sum()) for batch in loader] for _ in range(2)]))
"""
    output = python(script(tmp_path, PIPELINE + source), input=json.dumps(states)).stdout
    for step, line in zip(steps, output.splitlines(), strict=True):
        assert json.loads(line) == [epochs[0][step:], epochs[1]]


def test_epochs_around_a_state():
    with Loader(Dataset.range(9).shuffle(), 0) as loader:
        epochs = [list(loader), list(loader)]
        after_the_loop = loader.state_dict()
        epochs.append(list(loader))
        loader.load_state_dict(after_the_loop)
        assert (loader.epoch, list(loader)) == (2, epochs[2])

        loader.set_epoch(1)
        early = iter(loader)
        next(early)
        inside = loader.state_dict()
        for epoch, expected in [(1, epochs[1][1:]), (1, epochs[1][1:]), (0, epochs[0])]:
            loader.load_state_dict(inside)
            loader.set_epoch(epoch)
            assert list(loader) == expected
        with pytest.raises(mploader.Error, match="loaded a state"):
            next(early)


def test_an_indexed_pipeline_resumes_without_replay(calls):
    dataset = Dataset.range(10**12).shuffle().map(calls)
    with Loader(dataset, 2) as loader:
        loader.load_state_dict(Session.of(loader).pipeline.checkpoints.save(0, 10**9))
        got = list(islice(loader, 3))
    made = len(calls.values)
    assert got == list(dataset.skip(10**9, allow_reshuffled=True).take(3))
    assert made < 50_000


@pytest.mark.parametrize(
    "then",
    [
        lambda d: d.filter(lambda x: x % 2),
        lambda d: d.shuffle(500),
        lambda d: d.interleave(lambda x: [x, x]),
        lambda d: d.scan(0, lambda total, x: (total + x, total)),
        lambda d: d.cache(),
        lambda d: Dataset.range(1).flat_map(lambda _: d),
    ],
)
def test_a_stream_replays_a_bounded_distance(then, calls):
    state = state_after(then(Dataset.range(10**6).map(lambda x: x)), 40_000)
    with Loader(then(Dataset.range(10**6).map(calls)), 0) as loader:
        loader.load_state_dict(state)
        next(iter(loader))
    assert min(calls.values) > 15_000


@pytest.mark.parametrize("size", [3, 1100])
def test_resuming_deep_inside_a_shuffle_buffer_with_failures(size):
    dataset = Dataset.range(9000).map(lambda x: x + 0 // int(x % 97)).shuffle(size).ignore_errors()
    serial = list(dataset)
    with Loader(dataset, 0) as loader:
        done = 0
        for step in [1, 1000, 1024, 3000, 1500, 1500, 800]:
            assert list(islice(loader, step)) == serial[done : done + step]
            done += step
            loader.load_state_dict(through_json(loader.state_dict()))
        assert list(loader) == serial[done:]


def test_scan_saves_its_carry_with_its_types():
    Carry = namedtuple("Carry", "a b")
    initial = Carry({1: np.float32(0), "x": [float("nan"), b"\xff"]}, np.zeros((1, 2), np.uint8))
    dataset = Dataset.range(9).scan(initial, lambda s, x: (s._replace(b=s.b + 1), s))
    state = state_after(dataset, 7)
    assert unwrapped(fields_of(state)["position"])[1] is not None
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        assert exact(list(loader)) == exact(read(dataset, 0)[7:])


def test_a_state_that_does_not_fit_says_why():
    dataset = Dataset.range(20).map(int).batch(4)
    state = state_after(dataset, 2)
    cases = [
        (
            Loader(Dataset.range(20).map(int).batch(5).unbatch()),
            state_after(dataset.unbatch(), 2),
            r"(?s)different pipeline.*size=4.*size=5",
        ),
        (Loader(Dataset.range(20).map(int).batch(5)), state, "sizes that would do include 1, 2, 4"),
        (Loader(Dataset.range(21).map(int).batch(4)), state, "different pipeline"),
        (Loader(dataset, seed=1), state, "seed=0"),
        (Loader(dataset), state | {"format": 4}, "newer format"),
        (Loader(dataset), state | {"position": 3}, "damaged"),
        (Loader(dataset), {"format": 1}, "damaged"),
        (Loader(dataset), json.dumps(state)[:50], "damaged"),
    ]
    for loader, given, reason in cases:
        with pytest.raises(CheckpointError, match=reason):
            loader.load_state_dict(given)


def test_names_functions_and_delays_may_change_between_runs():
    state = state_after(Dataset.range(9).map(int), 7)
    with Loader(Dataset.range(9).sleep(1).map(str, name="text").prefetch(1), 0) as loader:
        loader.load_state_dict(state)
        assert list(loader) == ["7", "8"]
