"""Statistics, the verdict, and sizing by demand."""

import json
import time

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader.runtime.pool.autoscaler import Autoscaler, Rates
from mploader.tools.profiling.verdict import judge
from support import eventually


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_count_each_op_and_name_the_slowest_element(workers):
    nap = lambda x: time.sleep(0.5 if x == 77 else 0.001) or np.zeros(9000)
    dataset = Dataset.range(100).filter(lambda x: x % 2).map(nap, name="nap").batch(10)
    with Loader(dataset, workers) as loader:
        assert len(list(loader)) == 5
        stats = loader.stats()
    figures = json.loads(json.dumps(stats.to_dict(), allow_nan=False))
    counts = [(op["elements_in"], op["elements_out"]) for op in figures["ops"]]
    assert counts == [(0, 100), (100, 50), (50, 50), (50, 5)]
    assert stats.ops[2].seconds >= 0.549 and stats.consumer.wait_max_seconds > 0
    assert (stats.slowest[0].op, stats.slowest[0].element) == ("nap", 77)
    assert len(stats.workers) == workers and "source element 77" in str(stats)
    for worker in stats.workers:
        assert (
            worker.busy_fraction + worker.idle_fraction + worker.held_back_fraction
            == pytest.approx(1)
        )
        assert worker.pss_bytes > 1e6


def test_time_held_back_by_the_budget_is_counted():
    with Loader(
        Dataset.range(30).sleep(5000).map(lambda _: np.zeros(1 << 18)), 3, memory="1MiB"
    ) as loader:
        list(loader)
        assert max(worker.held_back_fraction for worker in loader.stats().workers) > 0


def settle(autoscaler, cpu, sleep, step, cores, limit=1e9, now=1.0):
    """Runs the autoscaler against a simple model of a machine, and returns the counts it tried."""
    counts = []
    for tick in range(60):
        count = autoscaler.workers
        supply = min(count / (cpu + sleep), cores / cpu, limit)
        rate = min(supply, 1 / step)
        autoscaler.decide(
            Rates(1 - rate * step, count * rate / supply, rate * cpu, rate), now + tick * 0.4, 64
        )
        counts.append(autoscaler.workers)
    return counts


def test_auto_grows_for_waiting_work_and_shrinks_when_it_idles():
    autoscaler = Autoscaler(cores=2)
    assert 4 <= max(settle(autoscaler, cpu=1e-4, sleep=0.04, step=0.01, cores=2)) <= 8
    assert settle(autoscaler, cpu=1e-4, sleep=0.04, step=1, cores=2, now=99)[-1] == 1


def test_auto_stays_near_the_cores_on_cpu_work_and_backs_off_when_more_do_not_help():
    for cores in (1.5, 2, 16):
        assert (
            cores
            <= max(settle(Autoscaler(cores), cpu=0.01, sleep=0, step=1e-5, cores=cores))
            <= cores + 1
        )
    assert settle(Autoscaler(2), cpu=1e-5, sleep=0.04, step=1e-3, cores=2, limit=100)[-1] <= 8


def test_auto_on_real_workers():
    with Loader(Dataset.range(10**6).sleep(40_000), "auto") as loader:
        loader.resize(1)
        loader.resize("auto")
        elements = enumerate(loader)

        def step():
            assert len(set(next(elements))) == 1
            return loader.workers >= 3

        eventually(step, 60)  # Its pause of 10 ms is the training step.
        eventually(lambda: loader.workers == 1, 60)


def run(count, rate, busy, cpu, coordinator):
    worker = {"busy_fraction": busy, "cpu_fraction": cpu, "held_back_fraction": 0}
    return {
        "worker_count": count,
        "elements_per_second": rate,
        "workers": [
            worker | {"index": i, "op_seconds": [1], "op_elements": [9]} for i in range(count)
        ],
        "ops": [
            {
                "name": "op",
                "seconds": 1,
                "elements_in": 9,
                "elements_out": 9,
                "unit_in": "sample",
                "unit_out": "sample",
                "tokens": 0,
                "padding": 0,
            }
        ],
        "elements": 9,
        "unit": "sample",
        "transport_seconds": 0,
        "queued_fraction": 0,
        "remote": {"requests": 0},
        "consumer": {"wait_fraction": 1},
        "coordinator_cpu_fraction": coordinator,
        "step_seconds": 0,
    }


@pytest.mark.parametrize(
    ("runs", "bound", "count"),
    [
        ([run(1, 10, 1, 1, 0.1), run(2, 19, 1, 1, 0.1), run(4, 20, 1, 0.5, 0.1)], "cpu", 2),
        ([run(1, 10, 1, 0.1, 0.1), run(4, 40, 1, 0.1, 0.1)], "waiting", 4),
        ([run(1, 50, 0.4, 0.4, 1), run(2, 51, 0.2, 0.2, 1)], "coordinator", 1),
    ],
)
def test_the_verdict(runs, bound, count):
    verdict = judge(runs, [Dataset.range(9)._node], [], 0, cores=2)
    assert (verdict["bound_by"], verdict["recommended_workers"]) == (bound, count)
