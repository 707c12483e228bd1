"""`concatenate`."""

from __future__ import annotations

from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import anything, fits
from mploader.data.elements.spec import common
from mploader.graph import Chunks, Context, Position, Request, Started, positions, then
from mploader.graph.chunk import merge
from mploader.graph.node import (
    INFINITE,
    MAX_LENGTH,
    UNKNOWN,
    Indexed,
    Node,
    SpecOf,
    Stream,
    Traits,
    limit_of,
)
from mploader.ops.mix.inputs import rows_by_input


class Concatenate(Indexed, Stream):
    """As a stream, its position is the number of the input being read, and the position in it."""

    kind = "concatenate"
    runs_in_lanes = True

    @classmethod
    def of(cls, first: Node, second: Node, name: str | None) -> Concatenate:
        """Joins a chain of calls into one node, so that a loop over many datasets stays shallow."""
        chained = isinstance(first, cls) and first.name is None
        return cls(inputs=(*(first.inputs if chained else [first]), second), name=name)

    @property
    def traits(self) -> Traits:
        return Traits(spread=len(self.inputs) if self.indexed else 1)

    @cached_property
    def cardinality(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    @cached_property
    def end_is_reshuffled(self) -> bool:
        return self.inputs[-1].end_is_reshuffled

    @property
    def never_ends(self) -> bool:
        return any(node.never_ends for node in self.inputs)

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.inputs if node.cardinality] or [of(self.input)])

    @cached_property
    def starts(self) -> Any:
        totals = accumulate(limit_of(node.cardinality) for node in self.inputs[:-1])
        return np.array([0, *(min(total, MAX_LENGTH) for total in totals)])

    def get(self, request: Request, context: Context) -> Started:
        choices = np.searchsorted(self.starts, request.indices, side="right") - 1
        parts = []
        for index, rows in rows_by_input(choices):
            wanted = request.select(rows, request.indices[rows] - self.starts[index])
            parts.append(context.on_branch(index).start(self.inputs[index], wanted))
        return then(lambda *chunks: merge(chunks, choices), *parts)

    def position_shape(self, position: Position) -> Any:
        numbers = range(len(self.inputs))
        return [
            numbers,
            self.inputs[position[0]] if fits(position, [numbers, anything]) else anything,
        ]

    def stream(self, context: Context, position: Position) -> Chunks:
        first, inner = position or (0, None)
        for index in range(first, len(self.inputs)):
            with context.on_branch(index).read(self.inputs[index], inner) as reader:
                yield from reader.relay(partial(positions.listed, positions.fixed(index)))
            inner = None
