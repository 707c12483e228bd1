"""`workers="auto"` does without workers where rows are too cheap to gain from them."""

import random
from itertools import cycle, groupby

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader.runtime.delivery.inline import InlineFeed
from mploader.runtime.pool import break_even
from mploader.runtime.pool.break_even import BreakEven, CostMeter, Costs, Mode
from mploader.runtime.session import Session

WORKERS, TRIAL, INLINE = Mode


def costs_in(mode, work, driver, step=0.0, untimed=0.0, workers=2, step_sleeps=False):
    """A model of a machine. `untimed` is work that the workers bill to transport."""
    if mode is not WORKERS:
        return Costs(work + untimed, step, work)
    interference = 0.0 if step_sleeps else driver
    waiting = max(0.0, max((work + untimed + driver) / workers, driver) - step)
    return Costs(waiting, step, work, untimed + 2 * driver, interference)


def modes(*phases, noise=0.0):
    """Those that the rule goes through, over ten minutes of each phase."""
    rule, rng, seen = BreakEven(), random.Random(0), [WORKERS]
    for phase in phases:
        for _ in range(2400):
            factor = 1 + rng.uniform(-noise, noise)
            costs = Costs(*(each * factor for each in costs_in(rule.mode, **phase)))
            seen.append(rule.decide(costs, len(seen) / 4))
    return [mode for mode, _ in groupby(seen)]


CHEAP = {"work": 1, "driver": 2}


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (CHEAP, [WORKERS, TRIAL, INLINE]),
        (CHEAP | {"step": 10}, [WORKERS, TRIAL, INLINE]),
        (CHEAP | {"step": 10, "step_sleeps": True}, [WORKERS]),
        (CHEAP | {"step": 1000}, [WORKERS]),
        ({"work": 100, "driver": 2}, [WORKERS]),
        ({"work": 100, "driver": 2, "workers": 1}, [WORKERS]),
        ({"work": 5, "driver": 2, "step": 10}, [WORKERS]),
        ({"work": 1, "driver": 1, "untimed": 20}, [WORKERS, TRIAL, WORKERS]),
    ],
)
def test_the_rule_settles(phase, expected):
    assert modes(phase, noise=0.2) == expected


def test_workers_come_back_for_costly_rows_and_go_again():
    away = [WORKERS, TRIAL, INLINE]
    assert modes(CHEAP, CHEAP | {"work": 50}, CHEAP) == away + away


def test_workers_come_back_when_a_slower_step_would_hide_their_work():
    phase = {"work": 2, "driver": 1, "untimed": 1, "workers": 1}
    assert modes(phase, phase | {"step": 10}) == [WORKERS, TRIAL, INLINE, WORKERS]


@pytest.mark.parametrize("work", [1.6, 2, 2.2, 2.4, 3])
def test_noise_near_the_threshold_does_not_make_it_flap(work):
    assert modes(CHEAP | {"work": work}, noise=0.5).count(TRIAL) <= 3


@pytest.fixture
def changes(monkeypatch):
    """Has "auto" take the next of its modes whenever this list is given an item."""
    order, due = cycle([TRIAL, WORKERS, TRIAL, INLINE, WORKERS]), []

    def decide(rule, costs, now):
        rule.mode = next(order)
        return rule.mode

    monkeypatch.setattr(BreakEven, "decide", decide)
    monkeypatch.setattr(CostMeter, "costs", lambda _: due.pop() if due else None)
    return due


TABLE = np.arange(300 * 4096).reshape(300, 4096)
TABLE.flags.writeable = False
NUMBERS = Dataset.from_tensor_slices(TABLE)


@pytest.mark.parametrize("rows", [NUMBERS.shuffle(), NUMBERS.shuffle(50)])
def test_changes_of_mode_keep_elements_and_states(rows, changes):
    on_workers, on_trial, inline = (False, True), (True, True), (True, False)
    phases, dataset = [on_workers, on_trial, on_workers, on_trial, inline], rows.repeat().batch(7)
    with Loader(dataset, "auto") as loader, Loader(dataset, 0) as plain:
        engine, pairs = Session.of(loader).engine, zip(loader, plain, strict=True)

        def step():
            assert np.array_equal(*next(pairs)) and loader.state_dict() == plain.state_dict()
            return type(engine._feed) is InlineFeed, bool(loader.worker_pids)

        for phase in phases:
            assert [step() for _ in range(5)] == [phase] * 5
            changes.append(True)
            while changes:  # It is looked at when the chunk in hand is used up.
                step()
        assert step() == on_workers and loader.stats().elements == plain.stats().elements


def test_a_count_ends_a_trial(changes):
    changes.append(True)
    with Loader(Dataset.range(10**9).batch(2), "auto") as loader:
        batches, engine = iter(loader), Session.of(loader).engine
        assert next(batches).tolist() == [0, 1] and type(engine._feed) is InlineFeed
        loader.resize(1)
        assert next(batches).tolist() == [2, 3] and type(engine._feed) is not InlineFeed


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Dataset.range(9), {"worker_init": int}),
        (Dataset.range(9), {"timeout": 60}),
        (Dataset.range(9).cache(), {}),
        (Dataset.range(9).map(int), {}),
        (Dataset.range(9).batch(1, collate=min), {}),
        (Dataset.from_generator(lambda: range(9)), {}),
        (Dataset.from_source(list(range(9))), {}),
        (Dataset.from_tensor_slices(np.arange(9)), {}),
    ],
)
def test_workers_that_are_relied_on_stay(dataset, options, changes):
    changes.append(True)
    with Loader(dataset, "auto", **options) as loader:
        assert list(loader) == list(range(9)) and changes


def test_costs_are_those_of_a_stretch_after_the_first_chunk(monkeypatch):
    engine, now = Session.of(Loader(Dataset.range(9), 0)).engine, [0.0]
    clock = type("Clock", (), {"perf_counter": lambda: now[0], "process_time": lambda: now[0] / 2})
    monkeypatch.setattr(break_even, "time", clock)
    meter, consumer, found = CostMeter(engine.counters, engine.consumer), engine.consumer, []
    for wait in [9.0] + [0.01] * 17:
        found.append(meter.costs())
        consumer.offered(rows := [None] * 10, 0)
        rows.clear()
        consumer.wait_seconds += wait
        meter.driver_cpu += 0.005
        now[0] += wait + 0.04
    assert not any(found[:-1])
    assert found[-1] == pytest.approx(Costs(0.001, 0.004, 0, 0.0005, 0.00025))
