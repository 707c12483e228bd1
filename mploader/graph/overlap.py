"""Reading an indexed node whose ops have threads, so that those never run dry."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from mploader.graph.chunk import Chunk
from mploader.graph.chunk_sizing import Limits, Steps
from mploader.graph.cursor import Chunks, Pause

_STEPS_STARTED = 3


class StartedCalls(Protocol):
    def wait(self) -> bool:
        """For a moment. Returns whether all have ended."""

    def cancel(self) -> None: ...


def overlapped(
    indices: range,
    start: Callable[[range], object],
    fetch: Callable[[range], Chunk],
    started: dict[Any, StartedCalls],
    steps: Steps,
    limits: Limits,
    pause: Pause,
) -> Chunks:
    """Starts each step's calls, which `start` adds to `started`, while the step before is under way."""
    queue: deque[tuple[range, list[StartedCalls]]] = deque()
    try:
        while indices or queue:
            while indices and len(queue) < (1 if limits.one_at_a_time else _STEPS_STARTED):
                wanted, before = indices[: steps.size()], len(started)
                if not limits.one_at_a_time:
                    start(wanted)
                queue.append((wanted, list(started.values())[before:]))
                indices = indices[len(wanted) :]
            wanted, its_calls = queue.popleft()
            steps.begin()
            for calls in its_calls:
                while not calls.wait():
                    yield pause
            chunk = fetch(wanted)
            steps.end(len(wanted), chunk.nbytes)
            yield chunk
    finally:
        for calls in started.values():
            calls.cancel()
