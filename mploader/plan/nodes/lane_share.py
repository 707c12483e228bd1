"""One lane's share of a source that is not made of blocks."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from mploader.data.columns.types import Dense
from mploader.graph import Chunk, Context, Request
from mploader.graph.chunk import EMPTY
from mploader.graph.kernel import Kernel
from mploader.graph.node import INFINITE, UNKNOWN, Node, SpecOf, Traits, limit_of
from mploader.ops.slice import Slice
from mploader.sources.memory.range import Range


class LaneShare(Kernel):
    """Elements `lane`, `lane + lanes` and so on of its second input. The first counts them."""

    kind = "lane's share"
    traits = Traits(costly=True)
    lanes: int

    @classmethod
    def of(cls, indexed: Node, lanes: int) -> LaneShare:
        count = indexed.cardinality
        rounds = Range(count=count if count == INFINITE else -(-count // lanes), name="rounds")
        return cls(inputs=(rounds, indexed), lanes=lanes)

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality if self.input.cardinality <= 0 else UNKNOWN

    def spec(self, of: SpecOf) -> Any:
        return of(self.inputs[1])

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        assert isinstance(chunk.column, Dense)
        indices = chunk.column.array * self.lanes + context.lane.number
        indices = indices[indices < limit_of(self.inputs[1].cardinality)]
        if not len(indices):
            return EMPTY
        return context.fetch(self.inputs[1], Request(indices, context.pass_key)).at(chunk.positions)


class LaneRows(Slice):
    """Of a generator, which every lane must run."""

    kind = "lane's rows"

    def first(self, context: Context) -> int:
        return context.lane.number
