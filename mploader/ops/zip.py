"""`zip`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.checkpoint.replay.members import varied, words_of
from mploader.checkpoint.replay.record import PAIRS, Loss, Replay, replays_in, unwrapped
from mploader.data.columns.types import Column, Record
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.graph import (
    Chunk,
    Chunks,
    Context,
    Position,
    Request,
    Started,
    lineage,
    positions,
    then,
)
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
from mploader.graph.positions import Positions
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
        return then(
            partial(self._zip, context), *[context.start(node, request) for node in self.inputs]
        )

    def position_shape(self, position: Position) -> Any:
        return list(self.inputs)

    def stream(self, context: Context, position: Position) -> Chunks:
        starts = zip(self.inputs, unwrapped(position) or [None] * len(self.inputs), strict=True)
        context = context.side_by_side(len(self.inputs))
        with ExitStack() as stack:
            readers = [stack.enter_context(context.read(node, start)) for node, start in starts]
            while True:
                for reader in readers:
                    if not (yield from reader.fill()):
                        return
                count = min(reader.available for reader in readers)
                yield self._located(context, [reader.take(count) for reader in readers])

    def _located(self, context: Context, parts: list[Chunk]) -> Chunk:
        located = positions.listed(*(part.positions for part in parts))
        made = self._zip(context, *parts)
        return made.at(located if self.is_enumerate else partial(_in_step, located))

    def _zip(self, context: Context, *parts: Chunk) -> Chunk:
        columns = (part.column for part in parts)
        chunk = parts[self.lead].holding(_nest(self.structure, columns, len(parts[0])))
        if context.op(self).is_replayed and not self.is_enumerate:
            chunk.members = np.sum([varied(words_of(p), i) for i, p in enumerate(parts)], axis=0)
        if not self.is_enumerate:
            chunk = lineage.of_fields(self, context, chunk, parts)
        failures = [item for part in reversed(parts) for item in part.failures().items()]
        return chunk.failing(dict(sorted(failures, key=lambda item: item[1].severity)))


def _in_step(inputs: Positions, row: int, after: bool) -> Position:
    """Inputs that let go of their buffers may fall out of step, so they should keep them if they can."""
    if not any(replays_in(own := inputs(row, after))):
        return own
    return Replay(PAIRS, own, None, Loss(pairings=1), positions.lazy(own))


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
