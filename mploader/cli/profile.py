"""`mploader profile`: measuring a loader at several worker counts."""

import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import click

from mploader.plan.repeated_work import repeated_work
from mploader.runtime.counters import Span
from mploader.runtime.engine import Engine
from mploader.runtime.session import Session
from mploader.tools.profiling import verdict
from mploader.tools.profiling.stats import Figures, between, take_stats
from mploader.tools.profiling.units import Flow
from mploader_workers.system import seconds_queued

_MOST_SPANS = 20_000
_MOST_TRIED = 64
_WARM_UP_FRACTION = 0.2
_WORTH_GOING_ON = 1.1
_LEAST_TIMEOUT_SECONDS = 20
_RANKS_SUPPOSED = 8


class _TooSlow(KeyboardInterrupt):
    """Of this kind so that no op takes it for an element's failure."""


def profile(loader: Any, counts: list[int] | None, seconds: float, step_seconds: float) -> Figures:
    """Of a `Session` or the drop-in. Without `counts`, doubles the workers for as long as that helps."""
    runs = list[Figures]()
    with ExitStack() as stack:
        for count in counts or [0, *(1 << power for power in range(11))]:
            engine, epochs = _with_workers(loader, count)
            stack.callback(engine.close)
            runs.append(_measure(engine, epochs, count, seconds, step_seconds))
            if epochs is not loader:
                engine.close()
            if counts is None and count >= 2:
                gain = runs[-1]["elements_per_second"] / runs[-2]["elements_per_second"]
                fed = step_seconds and runs[-1]["consumer"]["wait_fraction"] < 0.02
                if gain < _WORTH_GOING_ON or fed or count >= max(_MOST_TRIED, engine.size.cores):
                    break
    found = Flow(engine.root).ops, _repeated(loader)
    return verdict.judge(runs, *found, step_seconds, engine.size.cores) | {"runs": runs}


def _with_workers(loader: Any, count: int) -> tuple[Engine, Iterable[Any]]:
    if isinstance(loader, Session):
        loader.engine.resize(count)
        return loader.engine, loader
    from mploader.torch.dataloader import started_copy

    return started_copy(loader, count)


def _repeated(loader: Any) -> list[str]:
    if not isinstance(loader, Session):
        return []
    if loader.pipeline.share.world_size > 1:
        return [text[0].upper() + text[1:] for text in repeated_work(loader.pipeline.root)]
    if loader.pipeline.root.has_lanes:
        return []  # Their count suits some world size, which we do not know.
    with closing(loader.for_first_rank(_RANKS_SUPPOSED)) as ranked:
        texts = repeated_work(ranked.pipeline.root)
    return [f"On {_RANKS_SUPPOSED} ranks, {text}" for text in texts]


def _endlessly(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for element in loader:
            empty = False
            yield element
        if empty:
            raise click.ClickException(
                "the dataset has no elements, so there is nothing to profile"
            )


def _measure(
    engine: Engine, epochs: Iterable[Any], count: int, seconds: float, step_seconds: float
) -> Figures:
    elements = _endlessly(epochs)
    engine.counters.record_timeline(None)
    with _time_limit(max(_LEAST_TIMEOUT_SECONDS, 10 * seconds), count):
        pids = engine.start_workers() or [os.getpid()]
        if engine.settings.backend != "local":
            pids = []
        _consume(elements, seconds * _WARM_UP_FRACTION, step_seconds, deque(maxlen=0))
        engine.counters.record_timeline(spans := deque[Span]())
        queued = sum(map(seconds_queued, pids))
        earlier = take_stats(engine).to_dict()
        began, cpu = time.perf_counter(), time.process_time()
        waits = deque[Span]()
        step = _consume(elements, seconds, step_seconds, waits)
        took, cpu = time.perf_counter() - began, time.process_time() - cpu
        queued = sum(map(seconds_queued, pids)) - queued
        engine.counters.record_timeline(None)
    return between(earlier, take_stats(engine).to_dict(), took) | {
        "worker_count": count,
        "coordinator_cpu_fraction": cpu / took,
        "queued_fraction": max(0.0, queued) / took,
        "step_seconds": step,
        "began": began,
        "timeline": [*list(spans)[:_MOST_SPANS], *list(waits)[:_MOST_SPANS]],
    }


def _consume(
    elements: Iterator[Any], seconds: float, step_seconds: float, waits: deque[Span]
) -> float:
    """Returns what a step took on average. It sleeps, as a trainer does while the GPU works."""
    clock, steps, stepping = time.perf_counter, 0, 0.0
    asked = clock()
    deadline = asked + seconds
    for _ in elements:
        now = clock()
        if now - asked > 1e-4:
            waits.append(Span(-1, asked, now - asked, 1, "waiting"))
        asked = now
        if step_seconds:
            time.sleep(step_seconds)
            asked = clock()
            steps, stepping = steps + 1, stepping + asked - now
        if asked > deadline:
            break
    return stepping / max(1, steps)


@contextmanager
def _time_limit(seconds: float, count: int) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _TooSlow

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _TooSlow:
        message = f"too few elements came in {seconds:g} s with {count} workers; raise --seconds"
        raise click.ClickException(message) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
