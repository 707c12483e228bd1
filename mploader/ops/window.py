"""`window`."""

import zlib
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.checkpoint.replay.checks import Mark, Span, Trail
from mploader.checkpoint.replay.members import of_groups, records_in, words_of
from mploader.checkpoint.replay.record import WINDOW, Loss, Replay, replay_in
from mploader.data.columns.stack import as_record
from mploader.data.columns.types import Column, Indices, Rows
from mploader.data.elements.copying import own_rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position, lineage, positions
from mploader.graph.node import Pipeline, Stream
from mploader.graph.positions import Positions
from mploader.ops.batch import batch_of
from mploader.sources.memory.from_source import FromGroup

_MOST_AT_ONCE = 256


class Window(Stream):
    """Windows as lists. Its position is its input's, at the start of the next window.

    Where windows overlap, a resume reads again what the next one shares with those before.
    A window fails with any of its elements, and with any that it passes over on the way to the next.
    """

    kind = "window"
    shown = ("size", "shift", "stride", "drop_remainder")
    runs_in_lanes = replays = True

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def _span(self) -> int:
        return (self.size - 1) * self.stride + 1

    @cached_property
    def cardinality(self) -> int:
        if (count := self.input.cardinality) < 0:
            return count
        return len(range(0, count - (self._span - 1) * self.drop_remainder, self.shift))

    def stream(self, context: Context, position: Position) -> Chunks:
        replay = replay_in(position)
        if self._span <= self.shift or replay is None or replay.kind != WINDOW:
            return self._stream(context, position, Trail(self.label, None))
        trail = Trail(self.label, position)
        return trail.guarding(self._stream(context, trail.own, trail))

    def _stream(self, context: Context, position: Position, trail: Trail) -> Chunks:
        needed = max(self._span, self.shift)
        with context.read(self.input, position) as reader:
            while available := (yield from reader.fill(needed)):
                chunk, stop = reader.peek(), available if reader.drained else available - needed + 1
                if trail.expected is not None:
                    trail.add(chunk)
                row_bytes = chunk.nbytes // len(chunk)
                most = min(_MOST_AT_ONCE, 1 + context.chunk_bytes // (self.size * row_bytes))
                starts = range(0, stop, self.shift)[:most]
                reader.take(starts[-1] + self.shift)
                yield self._windows(chunk, starts, context)

    def _windows(self, chunk: Chunk, starts: range, context: Context) -> Chunk:
        windows, groups, kept, failures = [], [], [], list(chunk.failures())
        for start in starts:
            rows = np.arange(start, min(start + self._span, len(chunk)), self.stride)
            passed = [row for row in failures if start <= row < start + self.shift]
            if len(rows) == self.size or passed or not self.drop_remainder:
                groups.append(np.union1d(rows, passed) if passed else rows)
                windows.append(batch_of(self, context, chunk.take(groups[-1]), _own_list))
                kept.append(start)
        firsts = np.array(kept, np.int64)
        lasts = np.minimum(firsts + self.shift, len(chunk)) - 1
        located = positions.spanning(chunk.positions, firsts, lasts)
        if self._span > self.shift:
            span = Span(Mark(0, 0), words_of(chunk), chunk.positions)
            located = partial(_position, located, span, firsts, self.shift, self._span, self.stride)
        failed = any(type(window) is Failure for window in windows)
        members = of_groups(chunk, groups) if groups and context.op(self).is_replayed else None
        keys, origins = chunk.keys[firsts], chunk.origins[firsts]
        made = Chunk(Rows(windows), keys, origins, located, failed, members)
        return lineage.of_groups(self, context, made, chunk, groups, lineage.Join.GROUP)


def _position(
    own: Positions,
    span: Span,
    firsts: Indices,
    shift: int,
    length: int,
    stride: int,
    row: int,
    after: bool,
) -> Position:
    first = int(firsts[row])
    stop = min(first + length, len(span.words))
    shared = span.words[min(first + shift * after, stop) : stop]
    # With a stride, some of them have not been in any window yet.
    loss, reached = Loss(records_in(shared) * (stride > 1)), partial(span.positions, stop - 1, True)
    check = [0, len(shared), zlib.crc32(shared.data)]
    return Replay(WINDOW, own(row, after), check, loss, reached)


def _own_list(column: Column) -> list[Any]:
    """Windows overlap, and a function may change what it gets."""
    return own_rows(list(column.rows()))


def as_datasets(dataset: type[Pipeline], items: list[Any]) -> Any:
    """A dataset for each leaf of the elements' structure."""
    record = as_record(items, "element")
    if record is None:
        return dataset(FromGroup.of(items, False, "window"))
    return record.layout.build([as_datasets(dataset, field.rows()) for field in record.fields])
