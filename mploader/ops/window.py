"""`window`."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.data.columns.stack import as_record
from mploader.data.columns.types import Column, Rows
from mploader.data.elements.copying import own_rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.node import Pipeline, Stream
from mploader.ops.batch import batch_of
from mploader.sources.memory.from_source import FromSource

_MOST_AT_ONCE = 256


class Window(Stream):
    """Windows as lists. Its position is its input's, at the start of the next window.

    A window fails with any of its elements, and with any that it passes over on the way to the next.
    """

    kind = "window"
    shown = ("size", "shift", "stride", "drop_remainder")
    runs_in_lanes = True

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
        needed = max(self._span, self.shift)
        with context.read(self.input, position) as reader:
            while available := (yield from reader.fill(needed)):
                chunk, stop = reader.peek(), available if reader.drained else available - needed + 1
                row_bytes = chunk.nbytes // len(chunk)
                most = min(_MOST_AT_ONCE, 1 + context.chunk_bytes // (self.size * row_bytes))
                starts = range(0, stop, self.shift)[:most]
                reader.take(starts[-1] + self.shift)
                yield self._windows(chunk, starts, context)

    def _windows(self, chunk: Chunk, starts: range, context: Context) -> Chunk:
        windows, kept, failures = [], [], list(chunk.failures())
        for start in starts:
            rows = np.arange(start, min(start + self._span, len(chunk)), self.stride)
            passed = [row for row in failures if start <= row < start + self.shift]
            if len(rows) == self.size or passed or not self.drop_remainder:
                members = chunk.take(np.union1d(rows, passed) if passed else rows)
                windows.append(batch_of(self, context, members, _own_list))
                kept.append(start)
        firsts = np.array(kept, np.int64)
        lasts = np.minimum(firsts + self.shift, len(chunk)) - 1
        located = positions.spanning(chunk.positions, firsts, lasts)
        failed = any(type(window) is Failure for window in windows)
        return Chunk(Rows(windows), chunk.keys[firsts], chunk.origins[firsts], located, failed)


def _own_list(column: Column) -> list[Any]:
    """Windows overlap, and a function may change what it gets."""
    return own_rows(list(column.rows()))


def as_datasets(dataset: type[Pipeline], items: list[Any]) -> Any:
    """A dataset for each leaf of the elements' structure."""
    record = as_record(items, "element")
    if record is None:
        return dataset(FromSource.of(items, False, "window"))
    return record.layout.build([as_datasets(dataset, field.rows()) for field in record.fields])
