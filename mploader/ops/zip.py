"""`zip`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.columns import Column, Record
from mploader.core.cursor import Chunks
from mploader.core.node import INFINITE, UNKNOWN, Node, SpecOf
from mploader.core.scope import Request, Scope
from mploader.core.structure import layout_of, map_leaves
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Zip(Node):
    """`structure` has a leaf for each input. A stream's position lists the inputs' own."""

    kind = "zip"

    structure: Any
    lead: int = 0
    """The input whose keys and origins the output takes."""

    @cached_property
    def indexed(self) -> bool:
        return all(node.indexed for node in self.inputs)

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

    def get(self, request: Request, scope: Scope) -> Chunk:
        return self._zip([node.fetch(request, scope) for node in self.inputs])

    def stream(self, scope: Scope, position: Position) -> Chunks:
        starts = zip(self.inputs, position or [None] * len(self.inputs), strict=True)
        with ExitStack() as stack:
            readers = [stack.enter_context(node.read(scope, start)) for node, start in starts]
            while True:
                for reader in readers:
                    if not (yield from reader.fill()):
                        return
                count = min(reader.available for reader in readers)
                parts = [reader.take(count) for reader in readers]
                yield self._zip(parts).along(trail.listed(*(part.trail for part in parts)))

    def _zip(self, parts: Sequence[Chunk]) -> Chunk:
        columns = (part.column for part in parts)
        chunk = parts[self.lead].holding(_nest(self.structure, columns, len(parts[0])))
        failures = [item for part in reversed(parts) for item in part.failures().items()]
        return chunk.failing(dict(sorted(failures, key=lambda item: item[1].fatal)))


def _nest(structure: Any, columns: Iterator[Column], count: int) -> Column:
    layout = layout_of(structure)
    if layout is None:
        return next(columns)
    fields = [_nest(child, columns, count) for child in layout.children(structure)]
    return Record(layout, fields, count)
