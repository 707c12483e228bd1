"""What a process is working on, and for how long it has worked on what."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mploader.core.keys import Indices
from mploader.core.pace import Pace

T = TypeVar("T")

BOARD_BYTES = 256
TASK, BEAT, ELEMENT = range(3)
NO_ELEMENT = -1
_LABEL_AT = 32
_ORDINAL_BITS = 4
_OFFSET_BITS = 40
_IN_FILE = 1 << 58
NEXT_ORIGIN = 1 << _ORDINAL_BITS
_SLOWEST_KEPT = 5
_WORTH_TIMING = 50e-6


class Activity(NamedTuple):
    """One reading of a board. Two readings are equal only if nothing moved between them."""

    task: int
    beat: int
    tag: int
    op: str

    @property
    def element(self) -> int | None:
        return None if self.tag == NO_ELEMENT else self.tag >> _ORDINAL_BITS

    def __str__(self) -> str:
        if not self.op:
            return "on the next element"
        return f"in {self.op}" if self.element is None else locate(self.op, self.element)


def file_origins(files: Indices | int, offsets: Indices) -> Indices:
    """The origins of records that are known by file and offset, because none were counted."""
    origins: Indices = _IN_FILE | ((files << _OFFSET_BITS) + offsets) % _IN_FILE
    return origins


def name_origin(origin: int) -> str:
    if not _IN_FILE <= origin < 2 * _IN_FILE:
        return f"source element {origin}"
    file, offset = divmod(int(origin) - _IN_FILE, 1 << _OFFSET_BITS)
    return f"byte {offset} of source file {file}"


def locate(op: str, origin: int) -> str:
    return f"in {op}, at {name_origin(origin)}"


class Board:
    """The op and element in hand. A worker's is in shared memory, and outlives a crash."""

    def __init__(self, memory: Any = None) -> None:
        view = memoryview(bytearray(BOARD_BYTES) if memory is None else memory)
        self.slots = view[:_LABEL_AT].cast("q")
        self.label = view[_LABEL_AT:BOARD_BYTES]

    def read(self) -> Activity:
        label = bytes(self.label).rstrip(b"\0").decode(errors="replace")
        return Activity(self.slots[TASK], self.slots[BEAT], self.slots[ELEMENT], label)


def tags(origins: Indices) -> list[int]:
    """What to write in the ELEMENT slot for each row. Neighbours differ even if origins do not."""
    ordinals = np.arange(len(origins)) & ((1 << _ORDINAL_BITS) - 1)
    result: list[int] = ((origins << _ORDINAL_BITS) | ordinals).tolist()
    return result


@dataclass
class Tally:
    """An op's own time, its output, and its slowest calls as (seconds, source element)."""

    seconds: float = 0.0
    elements: int = 0
    slowest: list[tuple[float, int]] = field(default_factory=list)

    def add(self, seconds: float, elements: int, slowest: Iterable[tuple[float, int]]) -> None:
        self.seconds += seconds
        self.elements += elements
        if slowest:
            self.slowest = heapq.nlargest(_SLOWEST_KEPT, [*self.slowest, *slowest])


class Gauge:
    """What one process knows about one op. Ops of inner datasets bill their time to `payer`."""

    def __init__(self, label: str, payer: Gauge | None = None) -> None:
        self.label = label
        self.board_label = label.encode(errors="replace")[: BOARD_BYTES - _LABEL_AT].ljust(
            BOARD_BYTES - _LABEL_AT, b"\0"
        )
        self.payer: Gauge = payer.payer if payer else self
        self.tally = Tally()
        self.pace = Pace()
        self.seconds_per_call = _WORTH_TIMING
        self.inner: dict[tuple[int, str], Gauge] = {}

    def timed(self, items: Iterable[T], origins: Indices) -> Iterable[T]:
        """`items`, noting how long the loop spends on each, unless that would slow the loop."""
        return self._timed(items, origins) if self.seconds_per_call >= _WORTH_TIMING else items

    def _timed(self, items: Iterable[T], origins: Indices) -> Iterator[T]:
        calls = []
        for item, origin in zip(items, origins.tolist(), strict=True):
            start = perf_counter()
            yield item
            calls.append((perf_counter() - start, origin))
        self.payer.tally.add(0.0, 0, calls)


class Meter:
    """Bills every moment to the op that is running, and shows that op on the board."""

    def __init__(self, board: Board | None = None) -> None:
        self.board = board or Board()
        self._current: Gauge | None = None
        self._since = 0.0

    def switch(self, gauge: Gauge | None) -> Gauge | None:
        """Makes `gauge` the running op, and returns the one that was."""
        previous, now = self._current, perf_counter()
        if previous is not None:
            previous.payer.tally.seconds += now - self._since
        self._current, self._since = gauge, now
        board = self.board
        board.slots[BEAT] += 1
        board.slots[ELEMENT] = NO_ELEMENT
        if gauge is not None:
            board.label[:] = gauge.board_label
        return previous
