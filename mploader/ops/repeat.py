"""`repeat`."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.graph import Chunk, Chunks, Context, Position, Request, Started, positions
from mploader.graph.cursor import Pause
from mploader.graph.node import (
    INFINITE,
    MAX_LENGTH,
    Indexed,
    Node,
    Stream,
    Traits,
    early_children,
    walk,
)
from mploader.graph.positions import Positions
from mploader.order import hashing
from mploader.sources.records.blocks import BlockReader

_SPARE_PASSES = 16


class Repeat(Indexed, Stream):
    """As a stream, its position is the pass and the input's position."""

    kind = "repeat"
    shown = ("count",)
    traits = Traits(keeps_elements=True)
    runs_in_lanes = True
    only_counts = True

    count: int
    nesting: int
    """How many repeats it holds, itself included."""
    reads_blocks: bool
    next_start: Callable[[Position], Position] | None = None
    """For an input that counts on through the passes: its position in the next, from that at an end."""

    @classmethod
    def of(cls, node: Node, count: int, name: str | None) -> "Repeat":
        """Looks below now, since in a plan an exchange hides what it runs."""
        early = walk(node, early_children)
        nesting = 1 + len({each.identity for each in early if isinstance(each, Repeat)})
        blocks = any(isinstance(each, BlockReader) for each in walk(node))
        return cls(inputs=(node,), count=count, nesting=nesting, reads_blocks=blocks, name=name)

    @cached_property
    def cardinality(self) -> int:
        length = self.input.cardinality
        if length == 0 or self.count == 0:
            return 0
        if self.count == INFINITE:
            return INFINITE
        return length if length < 0 else length * self.count

    def counts_needed(self, most: int | None) -> list[int | None]:
        return [1 if self.count == INFINITE else None]

    def check(self) -> None:
        if self.count != INFINITE and self.cardinality > MAX_LENGTH:
            raise ValueError("a dataset holds at most 2**63 - 1 elements; repeat() is endless")

    def pass_key(self, pass_key: Any, number: Any) -> Any:
        """The first pass keeps its key, so that adding a `repeat` leaves that pass as it was."""
        later = hashing.digest(pass_key, self.nesting, number)
        if isinstance(number, int):
            return later if number else pass_key
        return np.where(number > 0, later, np.asarray(pass_key, np.uint64))

    def get(self, request: Request, context: Context) -> Started:
        length = self.input.cardinality
        if length == INFINITE:
            return context.start(self.input, request)
        passes, indices = np.divmod(request.indices, length)
        first = int(passes[0])
        pass_keys = self.pass_key(request.pass_keys, first if (passes == first).all() else passes)
        return context.start(self.input, Request(indices, pass_keys))

    def _most_empty_passes(self, context: Context) -> int:
        """How many passes in a row must be empty before we take all later ones to be."""
        lanes = context.lane.total
        # A lane gets other blocks in each pass, and one may be empty where the next is not.
        return lanes + _SPARE_PASSES if lanes > 1 and self.reads_blocks else 1

    def position_shape(self, position: Position) -> Any:
        return [COUNT, self.input]

    def stream(self, context: Context, position: Position) -> Chunks:
        number, inner = position or (0, None)
        empty_passes, most_empty = 0, self._most_empty_passes(context)
        is_whole = inner is None
        while self.count == INFINITE or number < self.count:
            empty_passes += is_whole
            pass_key = self.pass_key(context.pass_key, number)
            with context.in_pass(pass_key, number).read(self.input, inner) as reader:
                if (yield from reader.fill()):
                    empty_passes = 0
                located = partial(positions.listed, positions.fixed(number))
                if self.next_start is None:
                    yield from reader.relay(located)
                else:
                    while (yield from reader.fill()):
                        yield _moved(reader.take(reader.available), located)
            if empty_passes >= most_empty and self.count == INFINITE:
                return
            inner = self.next_start(reader.position()) if self.next_start else None
            number, is_whole = number + 1, True
            yield Pause.BUSY


def _moved(chunk: Chunk, located: Callable[[Positions], Positions]) -> Chunk:
    return chunk.at(located(chunk.positions))
