"""Starting the next steps while threads work on this one, so that they never run dry.

An op with threads gives a `Pending` for a chunk. The indexed ops above it pass that on, with their
own work attached by `then`. `look_ahead` keeps a few such steps under way, for any kind of input.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mploader.graph.chunk import Chunk
from mploader.graph.cursor import Chunks, Pause

if TYPE_CHECKING:
    from mploader.graph.context import Execution

STEPS_UNDER_WAY = 3
_POLL_SECONDS = 0.005


class Pending:
    """A chunk that is being made in other threads."""

    def poll(self, seconds: float) -> Started:
        """Waits for about so long. Returns the chunk, or else what to poll next."""
        raise NotImplementedError

    def cancel(self) -> None:
        raise NotImplementedError


Started = Chunk | Pending


def then(finish: Callable[..., Started], *parts: Started) -> Started:
    """`finish` of the parts' chunks: at once if they are all there, and else when they are."""
    for part in parts:
        if isinstance(part, Pending):
            return _Then(finish, list(parts))
    return finish(*parts)


class _Then(Pending):
    def __init__(self, finish: Callable[..., Started], parts: list[Started]) -> None:
        self._finish, self._parts = finish, parts

    def poll(self, seconds: float) -> Started:
        for index, part in enumerate(self._parts):
            if isinstance(part, Pending):
                part = self._parts[index] = part.poll(seconds)
            if isinstance(part, Pending):
                return self
        return self._finish(*self._parts)

    def cancel(self) -> None:
        for part in self._parts:
            cancel(part)


def cancel(started: Started) -> None:
    if isinstance(started, Pending):
        started.cancel()


def finished(started: Started) -> Chunk:
    """Blocks until the chunk is there."""
    while isinstance(started, Pending):
        started = started.poll(_POLL_SECONDS)
    return started


Starts = Iterator[tuple[Started, float] | Pause]
"""Starts a step whenever it is asked, and says what fraction of a full step that is."""


def look_ahead(starts: Starts, execution: Execution) -> Chunks:
    """The steps' chunks, in order. One that is there at once has nothing started behind it."""
    queue: deque[tuple[Started, float]] = deque()
    try:
        while True:
            room = 0 if execution.limits.one_at_a_time else STEPS_UNDER_WAY
            pause, under_way = None, sum(fraction for _, fraction in queue)
            while not queue or under_way < room:
                step = next(starts, None)
                if step is None or isinstance(step, Pause):
                    pause = step
                    break
                queue.append(step)
                if len(queue) > 1 or isinstance(step[0], Pending):
                    under_way += step[1]
                else:
                    del step
                    yield finished(queue.pop()[0])
            if not queue:
                if pause is None:
                    return
                yield pause
                continue
            # While threads are idle, more input is worth more than the first step's results.
            is_filling = pause is Pause.BUSY and under_way < 1
            first, fraction = queue[0]
            if isinstance(first, Pending):
                first = first.poll(0 if is_filling else _POLL_SECONDS)
            queue[0] = first, fraction
            if isinstance(first, Pending):
                # A worker ends its turn at a wait. Elsewhere, nobody would say when to ask again.
                yield Pause.WAITING if execution.in_worker and not is_filling else Pause.BUSY
            else:
                del first
                step = None
                yield finished(queue.popleft()[0])
    finally:
        for started, _ in queue:
            cancel(started)
