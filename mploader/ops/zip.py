"""`zip`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from mploader.data.columns.types import Column, Record
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.graph import Chunk, Chunks, Context, Position, Request, Started, positions, then
from mploader.graph.node import INFINITE, UNKNOWN, Indexed, SpecOf, Stream


class Zip(Indexed, Stream):
    """`structure` has a leaf for each input. A stream's position lists the inputs' own."""

    kind = "zip"

    structure: Any
    lead: int = 0
    """The input whose keys and origins the output takes."""

    @cached_property
    def cardinality(self) -> int:
        counts = {node.cardinality for node in self.inputs}
        return UNKNOWN if UNKNOWN in counts else min(counts - {INFINITE}, default=INFINITE)

    def spec(self, of: SpecOf) -> Any:
        specs = [of(node) for node in self.inputs]
        if any(spec is None for spec in specs):
            return None
        remaining = iter(specs)
        return map_leaves(lambda _: next(remaining), self.structure)

    def get(self, request: Request, context: Context) -> Started:
        return then(self._zip, *[context.start(node, request) for node in self.inputs])

    def position_shape(self, position: Position) -> Any:
        return list(self.inputs)

    def stream(self, context: Context, position: Position) -> Chunks:
        starts = zip(self.inputs, position or [None] * len(self.inputs), strict=True)
        context = context.side_by_side(len(self.inputs))
        with ExitStack() as stack:
            readers = [stack.enter_context(context.read(node, start)) for node, start in starts]
            while True:
                for reader in readers:
                    if not (yield from reader.fill()):
                        return
                count = min(reader.available for reader in readers)
                parts = [reader.take(count) for reader in readers]
                yield self._zip(*parts).at(positions.listed(*(part.positions for part in parts)))

    def _zip(self, *parts: Chunk) -> Chunk:
        columns = (part.column for part in parts)
        chunk = parts[self.lead].holding(_nest(self.structure, columns, len(parts[0])))
        failures = [item for part in reversed(parts) for item in part.failures().items()]
        return chunk.failing(dict(sorted(failures, key=lambda item: item[1].severity)))


def _nest(structure: Any, columns: Iterator[Column], count: int) -> Column:
    layout = layout_of(structure)
    if layout is None:
        return next(columns)
    fields = [_nest(child, columns, count) for child in layout.children(structure)]
    return Record(layout, fields, count)
