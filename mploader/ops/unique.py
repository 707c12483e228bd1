"""`unique`."""

from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.data.elements.tensors import is_tensor
from mploader.errors import ElementTypeError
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
        raise ElementTypeError(f"an integer or a string is needed, not {preview(value)}")
    return value


class UniqueKeys(Labelling):
    """Has the workers call the key function. Stored states know nothing of this op."""

    kind = "unique"
    traits = Traits(affects_output=False)

    def label_of(self, *element: Any) -> int | str | bytes:
        return as_key(self.fn(*element))


class Unique(Stream):
    """Its position is the number of elements read."""

    kind = "unique"
    traits = Traits(keeps_elements=True)
    lanes_advice = "save the unique elements first, and load those"

    is_labelled: bool = False

    def spec(self, of: SpecOf) -> Any:
        return of(self.input.input if self.is_labelled else self.input)

    def position_shape(self, position: Position) -> Any:
        return COUNT

    def stream(self, context: Context, position: Position) -> Chunks:
        seen: set[Any] = set()
        read, done = 0, position or 0
        with context.read(self.input) as reader:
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
                counted = chunk.at(positions.counted(read))
                read += len(chunk)
                yield counted.take(np.array(rows, np.int64))
