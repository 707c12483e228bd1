"""`take`, `skip` and `shard`: every so many elements of a range."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.graph import Chunks, Context, Position, Request, Started, positions
from mploader.graph.node import (
    INFINITE,
    MAX_LENGTH,
    UNKNOWN,
    Indexed,
    LaneSharder,
    Node,
    Stream,
    Traits,
    limit_of,
    with_inputs,
)
from mploader.terminal import printable


class Slice(Indexed, Stream):
    """As a stream, its position is the input's position and the number of elements read.

    A stream passes on the failures among the elements that it leaves out, since a failure may
    stand for many elements or for the rest of a file.
    """

    traits = Traits(keeps_elements=True)
    lanes_advice = "use filter, or pick from the source before it becomes a stream"

    start: int = 0
    stop: int | None = None
    step: int = 1

    @cached_property
    def cardinality(self) -> int:
        if self.stop == 0:
            return 0
        length = self.input.cardinality
        if length == UNKNOWN or (length == INFINITE and self.stop is None):
            return length
        stop = min(limit_of(length), MAX_LENGTH if self.stop is None else self.stop)
        return len(range(self.start, stop, self.step))

    def counts_needed(self, most: int | None) -> list[int | None]:
        return [self.stop]

    @property
    def never_ends(self) -> bool:
        return self.stop is None and self.input.never_ends

    def in_lanes(self, lanes: LaneSharder) -> Node:
        if (self.start, self.stop, self.step) == (0, None, 1):
            return with_inputs(self, [lanes.share(self.input)])
        return super().in_lanes(lanes)

    def get(self, request: Request, context: Context) -> Started:
        return context.start(self.input, request.at(request.indices * self.step + self.start))

    def first(self, context: Context) -> int:
        return self.start

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        inner, seen = position or (None, 0)
        stop = MAX_LENGTH if self.stop is None else self.stop
        start = self.first(context)
        if seen >= stop:
            return
        with context.read(self.input, inner) as reader:
            while seen < stop and (chunk := (yield from reader.read(stop - seen))):
                chunk = chunk.at(positions.listed(chunk.positions, positions.counted(seen)))
                first = max(start - seen, (start - seen) % self.step)
                seen += len(chunk)
                if first or self.step > 1:
                    rows = np.arange(min(first, len(chunk)), len(chunk), self.step)
                    if failures := chunk.failures():
                        rows = np.union1d(rows, list(failures))
                    chunk = chunk.take(rows)
                yield chunk


class Take(Slice):
    kind = "take"
    shown = ("stop",)
    lanes_advice = "move it after lanes(), where it counts over all lanes"
    only_counts = True


class Skip(Slice):
    kind = "skip"
    shown = ("start", "stop")


class Shard(Slice):
    kind = "shard"
    shown = ("start", "step")
    lanes_advice = "leave it out, since lanes and ranks share out the data already"


def check_skip(root: Node) -> None:
    """Raises if a `skip` after `root` would leave out other elements in each epoch."""
    if root.reshuffled_by is None or root.never_ends:
        return
    raise ValueError(
        f"skip follows {printable(root.reshuffled_by)}, which reshuffles in each epoch, so it "
        "would leave out other elements each time. For training and validation sets that do not "
        "overlap, use split() before any shuffle. To pass over steps once, as at a resume, use "
        "Loader.skip(steps). If other elements in each epoch are what you mean, pass "
        "skip(..., allow_reshuffled=True)."
    )
