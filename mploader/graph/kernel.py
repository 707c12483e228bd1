"""Kernels: ops without state, which can work on any piece of their input in any process."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from mploader.checkpoint.position_shapes import anything
from mploader.graph import positions
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context, Request
from mploader.graph.cursor import Chunks, Cursor, Reader, Reading, only
from mploader.graph.look_ahead import Started, then
from mploader.graph.node import Indexed, Node, Stream, Traits
from mploader.graph.positions import Position

Transformed = Reading[bool | None]
"""A kernel's cursor. It returns True if it ended the whole stream before its input did."""


class Last(NamedTuple):
    """From a kernel: the stream ends with this chunk."""

    chunk: Chunk


class Kernel(Stream):
    """Cutting a kernel's input anywhere leaves its joined output unchanged.

    Its position is that of its input. If it expands one element into many, its position is a pair:
    that of its input before the element, and the *inner* position, within the expansion.
    """

    def apply(self, chunk: Chunk, context: Context) -> Chunk | Last:
        raise NotImplementedError

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        """In place of `apply`, for a kernel that must see its inner position or choose its input."""
        return in_steps(self, reader, context, lambda chunk: self.apply(chunk, context))

    def next_cut(self, index: int) -> int:
        """The first index of its input, from this one on, at which a split may end."""
        return index

    def worker_for(self, chunk: Chunk) -> int | None:
        """The index of the only worker that may run it on `chunk`, if there is just one."""
        return None

    def position_shape(self, position: Position) -> Any:
        return [self.input, anything] if self.traits.expands else self.input

    def stream(self, context: Context, position: Position) -> Cursor:
        outer, (inner,) = peel([self.traits.expands], position)
        return Chain().link(self, context.open(self.input, outer), context, inner)


class Elementwise(Kernel, Indexed):
    """A kernel with one output for each input, which keeps a dataset indexed."""

    runs_in_lanes = one_to_one = True
    draws_order = False

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def counts_needed(self, most: int | None) -> list[int | None]:
        return [most]

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        raise NotImplementedError

    def get(self, request: Request, context: Context) -> Started:
        return then(lambda chunk: self.apply(chunk, context), context.start(self.input, request))


class Delegating(Stream):
    """An op that keeps order itself and leaves the user's function to an expanding `kernel`."""

    split_is: ClassVar[str]

    kernel: Kernel
    exchange: Node | None = None
    """Set by the planner, to run the kernel in a worker."""

    @property
    def traits(self) -> Traits:
        return Traits(helper=self.kernel)

    def delegate(self, chunk: Chunk, context: Context, inner: Position) -> Reader:
        """The kernel's output for `chunk` from `inner` on. Its positions are `[row, inner]`."""
        source, start = only(chunk.at(positions.counted(0))), [0, inner]
        workers = context.execution.workers
        if self.exchange is None or workers is None:
            return Reader(Chain().open([self.kernel], source, context, [inner]), start)
        cursor = workers.open(self.exchange, context, start, source)
        return Reader(context.timed(self.exchange, cursor), start)


def in_steps(
    kernel: Kernel, reader: Reader, context: Context, step: Callable[[Chunk], Chunk | Last]
) -> Transformed:
    """Applies `step` to the input, in chunks of bounded time and size."""
    steps, timer, stopped = context.steps(kernel), context.op(kernel).timer, False

    def measured(chunk: Chunk) -> Chunk:
        nonlocal stopped
        steps.begin()
        timer.totals.taken += len(chunk)
        if isinstance(result := step(chunk), Last):
            stopped = True
            return result.chunk
        steps.end(len(chunk), result.nbytes)
        return result

    # Such an input only counts, and its short chunks must not cut a step that is spread thin.
    fills_steps = kernel.spread > 1 and not kernel.input.inputs
    while not stopped and (yield from reader.fill(steps.size() if fills_steps else 1)):
        yield measured(reader.take(steps.size()))
    return stopped


def peel(expands: Sequence[bool], position: Position) -> tuple[Position, list[Position]]:
    """Splits the position of a chain of kernels into that of its source and one per kernel."""
    inners = []
    for nested in reversed(expands):
        position, inner = position if nested and position else (position, None)
        inners.append(inner)
    return position, inners[::-1]


def nest(expands: Sequence[bool], position: Position, inners: Sequence[Position]) -> Position:
    """The inverse of `peel`."""
    for nested, inner in zip(expands, inners, strict=True):
        if nested:
            position = [position, inner]
    return position


class Chain:
    """Applies kernels one after another, and notes whether one of them has ended the stream."""

    stopped = False

    def open(
        self,
        kernels: Sequence[Kernel],
        source: Cursor,
        context: Context,
        inners: Sequence[Position],
    ) -> Cursor:
        for kernel, inner in zip(kernels, inners, strict=True):
            source = context.timed(kernel, self.link(kernel, source, context, inner))
        return source

    def link(self, kernel: Kernel, source: Cursor, context: Context, inner: Position) -> Chunks:
        with Reader(source) as reader:
            if (yield from kernel.transform(reader, context, inner)):
                self.stopped = True
