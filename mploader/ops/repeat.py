"""`repeat`."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.determinism import hashing
from mploader.graph import Chunk, Chunks, Context, Position, Request, positions
from mploader.graph.cursor import Pause
from mploader.graph.node import INFINITE, MAX_LENGTH, Indexed, Stream, Traits, walk
from mploader.graph.position_shapes import COUNT


class Repeat(Indexed, Stream):
    """As a stream, its position is the pass and the input's position."""

    kind = "repeat"
    shown = ("count",)
    traits = Traits(keeps_elements=True)

    count: int

    @cached_property
    def cardinality(self) -> int:
        length = self.input.cardinality
        if length == 0 or self.count == 0:
            return 0
        if self.count == INFINITE:
            return INFINITE
        return length if length < 0 else length * self.count

    def check(self) -> None:
        if self.cardinality > MAX_LENGTH:
            raise ValueError("a dataset holds at most 2**63 - 1 elements; repeat() is endless")

    @cached_property
    def _nesting(self) -> int:
        return len({node.identity for node in walk(self) if isinstance(node, Repeat)})

    def _pass_key(self, pass_key: Any, number: Any) -> Any:
        """The first pass keeps its key, so that adding a `repeat` leaves that pass as it was."""
        later = hashing.digest(pass_key, self._nesting, number)
        if isinstance(number, int):
            return later if number else pass_key
        return np.where(number > 0, later, np.asarray(pass_key, np.uint64))

    def get(self, request: Request, context: Context) -> Chunk:
        length = self.input.cardinality
        if length == INFINITE:
            return context.fetch(self.input, request)
        passes, indices = np.divmod(request.indices, length)
        first = int(passes[0])
        pass_keys = self._pass_key(request.pass_keys, first if (passes == first).all() else passes)
        return context.fetch(self.input, Request(indices, pass_keys))

    def position_shape(self, position: Position) -> Any:
        return [COUNT, self.input]

    def stream(self, context: Context, position: Position) -> Chunks:
        number, inner = position or (0, None)
        while self.count == INFINITE or number < self.count:
            empty = inner is None
            pass_key = self._pass_key(context.pass_key, number)
            with context.in_pass(pass_key).read(self.input, inner) as reader:
                while chunk := (yield from reader.read()):
                    empty = False
                    yield chunk.at(positions.listed(positions.fixed(number), chunk.positions))
            if empty and self.count == INFINITE:
                return
            number, inner = number + 1, None
            yield Pause.BUSY
