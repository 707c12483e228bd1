"""`mploader profile`: measuring a loader at several worker counts."""

import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from mploader.coordinator.counters import Span
from mploader.loader import Loader, session_of
from mploader.profiling import interval, verdict
from mploader.profiling.interval import Figures

_MOST_SPANS = 20_000
_MOST_TRIED = 64
_WARM_UP_SHARE = 0.2
_WORTH_GOING_ON = 1.1
_LEAST_PATIENCE_SECONDS = 20


class _TooSlow(KeyboardInterrupt):
    """Of this kind so that no op takes it for an element's failure."""


def profile(
    loader: Loader, counts: list[int] | None, seconds: float, step_seconds: float
) -> Figures:
    """Without `counts`, doubles the workers for as long as that helps."""
    cores, runs = session_of(loader).size.cores, list[Figures]()
    with loader:
        for count in counts or [0, *(1 << power for power in range(11))]:
            runs.append(_measure(loader, count, seconds, step_seconds))
            if counts is None and count >= 2:
                gain = runs[-1]["elements_per_second"] / runs[-2]["elements_per_second"]
                fed = step_seconds and runs[-1]["consumer"]["wait_fraction"] < 0.02
                if gain < _WORTH_GOING_ON or fed or count >= max(_MOST_TRIED, cores):
                    break
    return verdict.judge(runs, step_seconds, cores) | {"runs": runs}


def _endlessly(loader: Loader) -> Iterator[Any]:
    while True:
        empty = True
        for element in loader:
            empty = False
            yield element
        if empty:
            raise click.ClickException(
                "the dataset has no elements, so there is nothing to profile"
            )


def _measure(loader: Loader, count: int, seconds: float, step_seconds: float) -> Figures:
    loader.resize(count)
    session, elements = session_of(loader), _endlessly(loader)
    session.record_timeline(None)
    with _time_limit(max(_LEAST_PATIENCE_SECONDS, 10 * seconds), count):
        session.start_workers()
        _consume(elements, seconds * _WARM_UP_SHARE, step_seconds, deque(maxlen=0))
        session.record_timeline(spans := deque[Span]())
        earlier, began, cpu = loader.stats().to_dict(), time.perf_counter(), time.process_time()
        waits = deque[Span]()
        step = _consume(elements, seconds, step_seconds, waits)
        took, cpu = time.perf_counter() - began, time.process_time() - cpu
        session.record_timeline(None)
    return interval.between(earlier, loader.stats().to_dict(), took) | {
        "worker_count": count,
        "coordinator_cpu_fraction": cpu / took,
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
