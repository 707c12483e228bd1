"""One call of `skip` on a stream: whether it pays to leave out the maps, and showing how far it is."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING

from mploader.graph.node import walk
from mploader.plan.skipping import bare
from mploader.runtime.engine import Engine

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 2.0
_REDRAW_SECONDS, _LINE_SECONDS = 0.1, 30.0
NEGLIGIBLE_SECONDS = 0.25


class StreamSkip:
    """Implements `Skip`."""

    def __init__(self, steps: int, engine: Engine, is_shown: bool) -> None:
        self.left = self._steps = steps
        self._engine, stripped = engine, bare(engine.root)
        self.has_bare = stripped is not None
        self._kept = {node.identity for node in walk(stripped)} if stripped else set()
        # Ranks of several groups may each be the first of their own.
        is_first = is_shown and os.environ.get("RANK", "0") == "0"
        self._display = _Display(steps) if is_first and sys.stderr is not None else None

    def advance(self, steps: int) -> None:
        self.left -= steps
        if self._display is not None:
            self._display.update(self._steps - self.left)

    def is_worth_reopening(self) -> bool:
        """It takes two openings, and neither can replay more than the kept ops have done so far."""
        if not self.has_bare:
            return False
        kept = spared = 0.0
        for identity, op in self._engine.counters.ops.items():
            if identity in self._kept:
                kept += op.timer.totals.seconds
            else:
                spared += op.timer.totals.seconds
        made = max(1, self._engine.consumer.elements + self._steps - self.left)
        return kept < NEGLIGIBLE_SECONDS or spared / made * self.left > 2 * kept

    def __enter__(self) -> StreamSkip:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._display is not None:
            self._display.close(None if error else self._steps - self.left)


class _Display:
    """A bar on a terminal, and else a line now and then. It has no thread, since workers may be forked."""

    def __init__(self, total: int) -> None:
        self._total, self._began = total, monotonic()
        self._due = self._began + QUIET_SECONDS
        self._is_shown = False
        self._bar: Progress | None = None

    def update(self, done: int) -> None:
        if (now := monotonic()) < self._due or done == self._total:
            return
        if not self._is_shown and sys.stderr.isatty():
            self._bar = _bar(self._total)
        self._is_shown, seconds = True, now - self._began
        text = f"{done:,} of {self._total:,} steps in {_duration(seconds)}"
        if done:
            text += f", about {_duration(seconds * (self._total - done) / done)} left"
        if self._bar is None:
            _say(f"skipping: {text}")
        else:
            self._bar.update(self._bar.task_ids[0], completed=done, description=text, refresh=True)
        self._due = now + (_LINE_SECONDS if self._bar is None else _REDRAW_SECONDS)

    def close(self, done: int | None) -> None:
        if self._bar is not None:
            self._bar.stop()
        if self._is_shown and done is None:
            _say("the skip has stopped, and the loader is where it was before")
        elif self._is_shown:
            _say(f"skipped {done:,} steps in {_duration(monotonic() - self._began)}")


def _bar(total: int) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    bar = Progress(
        "mploader: skipping",
        BarColumn(),
        "{task.description}",
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar


def _say(text: str) -> None:
    print(f"mploader: {text}", file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    """A count of steps that only means "to the end" may give more days than a timedelta holds."""
    return str(timedelta(seconds=round(min(seconds, 1e9))))
