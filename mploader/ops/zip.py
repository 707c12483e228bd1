"""`zip`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from mploader.data.columns.types import Column, Record
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.graph import Chunk, Chunks, Context, Position, Request, Started, positions, then
from mploader.graph.node import (
    INFINITE,
    UNKNOWN,
    Identity,
    Indexed,
    LaneSharder,
    Node,
    SpecOf,
    Stream,
    walk,
    with_inputs,
)
from mploader.sources.memory.from_tensors import FromTensors
from mploader.sources.memory.range import Range
from mploader.terminal import printable


class Zip(Indexed, Stream):
    """`structure` has a leaf for each input. A stream's position lists the inputs' own."""

    kind = "zip"
    one_to_one = True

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

    @property
    def is_enumerate(self) -> bool:
        return self.lead == 1

    @cached_property
    def end_is_reshuffled(self) -> bool:
        return any(node.end_is_reshuffled for node in self.inputs) and all(
            node.end_is_reshuffled or node.never_ends for node in self.inputs
        )

    def in_lanes(self, lanes: LaneSharder) -> Node:
        if self.is_enumerate:  # Each lane has all of the numbers.
            return with_inputs(self, [self.input, lanes.share(self.inputs[1])])
        if len({found for node in self.inputs if (found := _sources(node))}) > 1:
            raise ValueError(
                f"{printable(self.label)} of streams from different sources would pair the wrong "
                "elements, since each source is dealt to the lanes in its own way; zip them while "
                "they are indexed, or keep the fields in one file"
            )
        return with_inputs(self, map(lanes.share, self.inputs))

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
                yield self._located([reader.take(count) for reader in readers])

    def _located(self, parts: list[Chunk]) -> Chunk:
        return self._zip(*parts).at(positions.listed(*(part.positions for part in parts)))

    def _zip(self, *parts: Chunk) -> Chunk:
        columns = (part.column for part in parts)
        chunk = parts[self.lead].holding(_nest(self.structure, columns, len(parts[0])))
        failures = [item for part in reversed(parts) for item in part.failures().items()]
        return chunk.failing(dict(sorted(failures, key=lambda item: item[1].severity)))


def _sources(root: Node) -> frozenset[Identity]:
    """Those whose elements differ, and that lanes divide. A file has the numbers of its blocks."""
    numbers = {node.input for node in walk(root) if isinstance(node, Zip) and node.is_enumerate}
    sources = {node for node in walk(root) if node.indexed and not node.inputs} - numbers
    return frozenset(node.identity for node in sources if not isinstance(node, FromTensors))


def _nest(structure: Any, columns: Iterator[Column], count: int) -> Column:
    layout = layout_of(structure)
    if layout is None:
        return next(columns)
    fields = [_nest(child, columns, count) for child in layout.children(structure)]
    return Record(layout, fields, count)


def enumerated(node: Node, start: int, name: str) -> Zip:
    numbers = Range(start=start, count=INFINITE, name="numbers")
    return Zip(inputs=(numbers, node), structure=(0, 1), lead=1, name=name)
