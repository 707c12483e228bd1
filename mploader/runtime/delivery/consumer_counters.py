"""What the consumer has taken, and how long it has had to wait."""

from collections import deque
from time import perf_counter
from typing import Any

_WAITS_KEPT = 4096


class ConsumerCounters:
    """Only a call that finds no element at hand is timed. The others cost no more than a `pop`."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.skipped = 0
        self.wait_seconds = 0.0
        self.first_wait: float | None = None
        self.began: float | None = None
        self.latest = 0.0
        self.waiting_since: float | None = None
        self.waits: deque[tuple[float, int]] = deque(maxlen=_WAITS_KEPT)
        """Recent waits, each with the number of elements that it brought."""
        self._warned_of: set[str] = set()
        self._offered = 0
        self._brought = 0
        self._rows: deque[Any] = deque()

    @property
    def elements(self) -> int:
        return self._offered - len(self._rows)

    def waited_so_far(self) -> float:
        """With the wait that is going on."""
        since = self.waiting_since if self.began is not None else None
        return self.wait_seconds + (0.0 if since is None else perf_counter() - since)

    def offered(self, rows: deque[Any], nbytes: int) -> None:
        self._offered += len(rows)
        self._brought = len(rows)
        self._rows = rows
        self.nbytes += nbytes

    def withdrawn(self, rows: deque[Any]) -> None:
        if rows is self._rows:
            self._offered -= len(rows)
            self._rows = deque()

    def is_first_warning(self, topic: str) -> bool:
        first = topic not in self._warned_of
        self._warned_of.add(topic)
        return first

    def start_waiting(self) -> float:
        self.waiting_since = perf_counter()
        return self.waiting_since

    def waited(self, began: float, ended: float) -> None:
        self.latest, self.waiting_since = ended, None
        if self.began is None:
            # The first wait is for the workers to start, which says nothing about their speed.
            self.began, self.first_wait = began, ended - began
        else:
            self.wait_seconds += ended - began
            self.waits.append((ended - began, max(1, self._brought)))
        self._brought = 0
