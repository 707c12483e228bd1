"""Comparing what an op reads again at a resume with what it had read when the state was saved."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, anything, fits
from mploader.checkpoint.replay.members import words_of
from mploader.checkpoint.replay.record import Loss, Replay, replay_in, replays_in, unwrapped
from mploader.data.columns.types import Indices
from mploader.errors import CheckpointError
from mploader.graph import positions
from mploader.graph.chunk import EMPTY, Chunk
from mploader.graph.cursor import Chunks, Reader, Reading
from mploader.graph.failure import Failure, Severity
from mploader.graph.positions import LazyPosition, Position, Positions
from mploader.order.hashing import Keys


class ReplayDiffers(CheckpointError):
    """The refusal that `on_change="continue"` gets past."""


def refusal(what: str) -> Failure:
    error = ReplayDiffers(
        f"{what} is not what it was when the state was saved, so a resume from there would repeat "
        "some elements and lose others. A function has changed, or does not give the same results "
        'in every run. Undo the change, or pass on_change="continue" to go on after the last record '
        "that was read, without those that were waiting in buffers"
    )
    return Failure(error, Severity.FATAL)


def is_refusal(chunk: Chunk, kind: type[CheckpointError] = ReplayDiffers) -> bool:
    """A replay is checked before its op gives anything, so a refusal is the first element."""
    first = chunk.failures().get(0)
    return first is not None and isinstance(first.error, kind)


def first_refusal(opened: Iterable[tuple[Reader, Position]]) -> Reading[Chunk]:
    """For an op that may be long in coming to some of its inputs: has those replay now."""
    for reader, start in opened:
        if any(replay.is_loaded for replay in replays_in(start)):
            yield from reader.fill()
            if is_refusal(first := reader.peek(), CheckpointError):
                return first.slice(0, 1)
    return EMPTY


class _Ends(Exception):
    def __init__(self, failed: Chunk) -> None:
        self.failed = failed


class Check:
    """One op's check, from the position at which it is opened. `own` is that position, unwrapped."""

    def __init__(self, label: str, position: Position) -> None:
        self._label, self.own, replay = label, unwrapped(position), replay_in(position)
        self.expected = replay.check if replay is not None and replay.is_loaded else None
        """None once nothing is left to compare."""

    def refused(self) -> Chunk:
        return Chunk.of_failure(refusal(f"the input of {self._label}"), None)

    def compare(self, found: Any, read: Chunk = EMPTY) -> None:
        """Ends the guarded cursor if they differ, or if the replay broke off within `read`."""
        if self.expected is None:
            return
        if (row := read.fatal_row()) is not None:
            raise _Ends(read.slice(row, row + 1))
        if found != self.expected:
            raise _Ends(self.refused())
        self.expected = None

    def guarding(self, chunks: Reading[Any]) -> Reading[Any]:
        """The op's cursor, which gives no element until the comparison has been made."""
        return chunks if self.expected is None else self._guarded(chunks)

    def _guarded(self, chunks: Reading[Any]) -> Chunks:
        with closing(chunks):
            try:
                while self.expected is not None:
                    item = next(chunks, None)
                    if item is None or (isinstance(item, Chunk) and item):
                        self.compare(None, item or EMPTY)  # It must have been made by now.
                    if item is not None:
                        yield item
                del item
                yield from chunks
            except _Ends as end:
                yield end.failed


class Mark(NamedTuple):
    """A point in an op's input: the elements since it was opened, and a running CRC of them."""

    elements: int
    crc: int


class Span(NamedTuple):
    """A run of an op's input, without the elements themselves."""

    start: Mark
    words: Keys
    positions: Positions

    def mark(self, rows: int) -> Mark:
        return Mark(self.start.elements + rows, zlib.crc32(self.words[:rows].data, self.start.crc))

    def check(self, anchor: Mark, rows: int) -> list[int]:
        """Of the input from `anchor` up to so many of its own rows."""
        end = self.mark(rows)
        return [anchor.crc, end.elements - anchor.elements, end.crc]

    def replay(
        self, kind: str, own: Position, anchor: Mark, rows: int, loss: Loss, *empty: Any
    ) -> Replay:
        """`empty` is what follows the input's position in that of the op, when it holds nothing."""
        reached = partial(self.positions, max(0, rows - 1), rows > 0)
        return Replay(kind, own, self.check(anchor, rows), loss, followed_by(reached, *empty))


def followed_by(first: LazyPosition, *rest: Any) -> LazyPosition:
    return partial(_followed_by, first, rest)


def _followed_by(first: LazyPosition, rest: tuple[Any, ...]) -> Position:
    return [first(), *rest]


class Trail(Check):
    """For an op that reads many elements again. Its check is `[CRC before them, count, CRC after]`.

    One CRC runs through the whole input, so a check can start and end anywhere at no further cost.
    """

    def __init__(self, label: str, position: Position) -> None:
        super().__init__(label, position)
        replay = replay_in(position)
        check: Any = None if replay is None else replay.check
        is_sound = fits(check, [range(1 << 32), COUNT, anything])
        seed, self._count = map(int, check[:2]) if is_sound else (0, 0)
        self.start = self.mark = Mark(0, seed)
        if is_sound and not self._count:
            self.expected = None

    def add(self, chunk: Chunk, labels: Indices | None = None) -> Span:
        """Its next elements. `labels` are numbers of up to 32 bits that decide what it does with each."""
        words = words_of(chunk)
        if labels is not None:
            words = words ^ (labels.astype(np.uint64) << np.uint64(32))
        return self._add(words, chunk.positions, chunk)

    def end(self, position: LazyPosition) -> Span:
        """The end of the input, which counts as one more element."""
        return self._add(np.zeros(1, np.uint64), positions.between(position, position), EMPTY)

    def _add(self, words: Keys, located: Positions, chunk: Chunk) -> Span:
        span = Span(self.mark, np.ascontiguousarray(words), located)
        self.mark = span.mark(len(words))
        if self.expected is not None:
            rows = min(len(words), self._count - span.start.elements)
            read = chunk.slice(0, min(rows, len(chunk)))
            if self.mark.elements >= self._count or read.fatal_row() is not None:
                self.compare(span.check(self.start, rows), read)
        return span
