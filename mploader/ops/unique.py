"""`unique`."""

from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.old.positions import unique_position
from mploader.checkpoint.position_shapes import COUNT
from mploader.checkpoint.replay.checks import Mark, Span, Trail
from mploader.checkpoint.replay.record import CARRY, Loss
from mploader.data.elements.tensors import is_tensor
from mploader.errors import ElementTypeError
from mploader.functions.awaiting import awaited
from mploader.functions.calls import call_each
from mploader.graph import Chunks, Context, Position, positions
from mploader.graph.failure import preview
from mploader.graph.node import SpecOf, Stream, Traits
from mploader.ops.sequences.sizes_and_groups import Labelling, unlabelled


def as_key(value: Any) -> int | str | bytes:
    """An integer or a string, however it is wrapped."""
    if (isinstance(value, (np.generic, np.ndarray)) or is_tensor(value)) and not value.ndim:
        value = value.item()
    if not isinstance(value, (int, str, bytes)):
        awaited(value)
        raise ElementTypeError(f"an integer or a string is needed, not {preview(value)}")
    return value


class UniqueKeys(Labelling):
    """Has the workers call the key function. Stored states know nothing of this op."""

    kind = "unique"
    traits = Traits(affects_output=False)

    def label_of(self, *element: Any) -> int | str | bytes:
        return as_key(self.fn(*element))


class Unique(Stream):
    """Its position is `[input position at which it began, elements read]`."""

    kind = "unique"
    traits = Traits(keeps_elements=True)
    lanes_advice = "save the unique elements first, and load those"
    replays = True

    is_labelled: bool = False

    def spec(self, of: SpecOf) -> Any:
        return of(self.input.input if self.is_labelled else self.input)

    def position_shape(self, position: Position) -> Any:
        return COUNT if type(position) is int else [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        trail = Trail(self.label, position)
        return trail.guarding(self._unique(context, trail))

    def _unique(self, context: Context, trail: Trail) -> Chunks:
        seen: set[Any] = set()
        read, (start, done) = 0, unique_position(trail.own)
        with context.read(self.input, start) as reader:
            while chunk := (yield from reader.read()):
                if self.is_labelled:
                    chunk, keys = unlabelled(chunk, None)
                else:
                    checked = call_each(self, context, chunk, as_key, unpack=False)
                    chunk, keys = chunk.failing(checked.failures()), checked.column.rows()
                failures, rows = chunk.failures(), []
                for row, key in enumerate(keys):
                    if row in failures:
                        is_new = failures[row].fatal or read + row >= done
                    else:
                        is_new = key not in seen and read + row >= done
                        seen.add(key)
                    rows += [row] * is_new
                located = partial(_position, start, trail.start, trail.add(chunk))
                counted = chunk.at(positions.stepped(located))
                read += len(chunk)
                yield counted.take(np.array(rows, np.int64))


def _position(start: Position, first: Mark, span: Span, rows: int) -> Position:
    return span.replay(CARRY, [start, span.start.elements + rows], first, rows, Loss(carries=1), 0)
