"""Kernels: ops without state, which can work on any piece of their input in any process."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from mploader.core import keys, trail
from mploader.core.chunk import Chunk
from mploader.core.columns import Column
from mploader.core.cursor import Cursor, Reader, only
from mploader.core.keys import Indices
from mploader.core.node import Measured, Node
from mploader.core.scope import Request, Scope
from mploader.core.trail import Position

Transformed = Generator[Chunk, None, bool | None]
"""A kernel's cursor. It returns True if it ended the whole stream before its input did."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Kernel(Node):
    """Cutting a kernel's input anywhere leaves its joined output unchanged.

    Its position is that of its input. If it `expands` one element into many, its position is a
    pair: that of its input before the element, and that within the expansion.
    """

    expands: ClassVar[bool] = False
    expands_without_bound: ClassVar[bool] = False
    pinned: ClassVar[bool] = False
    """Whether an element must go to the worker whose index is its origin."""

    @property
    def granule(self) -> int:
        """If more than 1, its input may be cut only at multiples of this."""
        return 1

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        raise NotImplementedError

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        """The output for `source`, starting at `inner` in the expansion of its first element."""
        run, pace = scope.run, scope.op(self).gauge.pace
        with Reader(source) as reader:
            while chunk := (yield from reader.read(run.size(pace))):
                began, count = run.clock(), len(chunk)
                chunk = self.apply(chunk, scope)
                pace.record(count, run.clock() - began, chunk.nbytes, run.chunk_bytes)
                if inner:
                    chunk, inner = chunk.slice(min(inner, len(chunk)), len(chunk)), None
                yield chunk
        return None

    def stream(self, scope: Scope, position: Position) -> Cursor:
        outer, (inner,) = peel([self.expands], position)
        return self.transform(self.input.open(scope, outer), scope, inner)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Elementwise(Kernel):
    """A kernel with one output for each input, which keeps a dataset indexed."""

    @cached_property
    def indexed(self) -> bool:
        return self.input.indexed

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def count_up_to(self, most: int) -> int:
        return self.input.count_up_to(most)

    def get(self, request: Request, scope: Scope) -> Chunk:
        return self.apply(self.input.fetch(request, scope), scope)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Delegating(Node):
    """An op that keeps order itself and leaves the user's function to an expanding `kernel`."""

    split_is: ClassVar[str]

    kernel: Kernel
    elsewhere: Callable[[Cursor, Scope, Position], Cursor] | None = None
    """Set by the planner, to run the kernel in a worker."""
    look_ahead: Callable[[], int] = int
    """How many calls are worth starting before they are needed."""

    @property
    def parts(self) -> tuple[Node, ...]:
        return (*self.inputs, self.kernel)

    def delegate(self, chunk: Chunk, scope: Scope, inner: Position) -> Reader:
        """The kernel's output for `chunk` from `inner` on. Its positions are `[row, inner]`."""
        source = only(chunk.along(trail.counted(0)))
        if self.elsewhere is not None:
            return Reader(self.elsewhere(source, scope, [0, inner]), [0, inner])
        return Reader(Chain([self.kernel], source, scope, [inner]).cursor, [0, inner])


def children(
    parents: Chunk, column: Column, rows: Indices, counts: Indices, firsts: Indices | int = 0
) -> Chunk:
    """An expanding kernel's output: for each of `rows`, so many items, numbered from its first."""
    parent = np.repeat(rows, counts)
    ordinals = np.arange(len(parent)) - np.repeat(np.cumsum(counts) - counts - firsts, counts)
    return Chunk(
        column,
        keys.derive(parents.keys[parent], ordinals),
        parents.origins[parent],
        trail.listed(trail.within(parents.trail, parent), trail.numbered(ordinals)),
    )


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
    """A cursor over kernels applied in turn to `source`."""

    def __init__(
        self, kernels: Sequence[Kernel], source: Cursor, scope: Scope, inners: Sequence[Position]
    ) -> None:
        self.stopped = False
        """Whether a kernel ended the stream, so that no later input matters."""
        for kernel, inner in zip(kernels, inners, strict=True):
            watched = self._watch(kernel.transform(source, scope, inner))
            source = Measured(watched, scope.op(kernel).gauge, scope.run.meter)
        self.cursor = source

    def _watch(self, cursor: Transformed) -> Generator[Chunk, None, None]:
        if (yield from cursor):
            self.stopped = True
