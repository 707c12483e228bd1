"""The base classes of ops: immutable descriptions, which `open` turns into running cursors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk
from mploader.core.cursor import Chunks, Cursor, Reader
from mploader.core.meter import Gauge, Meter
from mploader.core.scope import Request, Scope
from mploader.core.trail import Position

INFINITE, UNKNOWN = -1, -2
MAX_LENGTH = (1 << 63) - 1

N = TypeVar("N", bound="Node")
SpecOf = Callable[["Node"], Any]


class Identity:
    """Shared by a node and the copies that planning makes of it."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    """An op applied to its inputs.

    An *indexed* node has a known length and implements `get`; its position is an index. Any other
    is a *stream* and implements `stream`.
    """

    kind: ClassVar[str]
    shown: ClassVar[tuple[str, ...]] = ()
    """The attributes that decide the output, apart from functions: printed and fingerprinted."""

    affects_output: ClassVar[bool] = True
    may_run_early: ClassVar[bool] = True
    """Whether an epoch may be started before the user asks for it."""

    inputs: tuple[Node, ...] = ()
    name: str | None = None
    identity: Identity = field(default_factory=Identity)

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def function(self) -> Any:
        """The user's code that this op runs, if any."""
        return None

    @property
    def is_costly(self) -> bool:
        """Whether the op's own work belongs in a worker."""
        return self.function is not None

    @property
    def is_random(self) -> bool:
        return False

    @cached_property
    def label(self) -> str:
        """What errors and profiles call the op."""
        if self.name is not None or self.function is None:
            return self.kind if self.name is None else self.name
        function = getattr(self.function, "func", self.function)
        return f"{self.kind}({getattr(function, '__name__', type(function).__name__)})"

    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.shown}

    def describe_parameters(self) -> str:
        """Those that are set, for people."""
        items = self.parameters().items()
        return ", ".join(f"{k}={v}" for k, v in items if v is not None and v is not False)

    @cached_property
    def indexed(self) -> bool:
        return False

    @cached_property
    def cardinality(self) -> int:
        return UNKNOWN

    def count_up_to(self, most: int) -> int:
        """The cardinality, or any number from `most` up if it is at least that. May spare a scan."""
        return self.cardinality

    @property
    def stride(self) -> int:
        """For an indexed node: how far its position moves with each element."""
        return 1

    @property
    def end(self) -> int:
        """For an indexed node: the position from which there are no more elements."""
        return limit_of(self.cardinality)

    @property
    def parts(self) -> tuple[Node, ...]:
        """Its inputs, and any other nodes that it runs."""
        return self.inputs

    def spec(self, of: SpecOf) -> Any:
        """The element spec, given a way to find those of the inputs; None if it cannot be told."""
        return None

    def check(self) -> None:
        """Raises if the inputs are already known not to fit. Called when the op is built."""

    def get(self, request: Request, scope: Scope) -> Chunk:
        """The elements at some indices, which are in range and may repeat."""
        raise NotImplementedError

    def stream(self, scope: Scope, position: Position) -> Cursor:
        """The elements from `position` on."""
        raise NotImplementedError

    def fetch(self, request: Request, scope: Scope) -> Chunk:
        """`get`, measured. This is how other nodes call it."""
        gauge, meter = scope.op(self).gauge, scope.run.meter
        previous = meter.switch(gauge)
        try:
            chunk = self.get(request, scope)
        finally:
            meter.switch(previous)
        gauge.tally.elements += len(chunk)
        return chunk

    def open(self, scope: Scope, position: Position = None) -> Cursor:
        """A cursor over any node."""
        if self.indexed:
            return self.between(scope, position or 0, self.end)
        return Measured(self.stream(scope, position), scope.op(self).gauge, scope.run.meter)

    def read(self, scope: Scope, position: Position = None) -> Reader:
        return Reader(self.open(scope, position), position)

    def between(self, scope: Scope, start: int, stop: int) -> Chunks:
        """A cursor over a range of an indexed node."""
        run, pace, stride = scope.run, scope.op(self).gauge.pace, self.stride
        while start < stop:
            began = run.clock()
            count = min(run.size(pace), len(range(start, stop, stride)))
            request = Request(np.arange(count, dtype=np.int64) * stride + start, scope.turn)
            chunk = self.fetch(request, scope).along(trail.counted(start, stride))
            pace.record(count, run.clock() - began, chunk.nbytes, run.chunk_bytes)
            start += count * stride
            yield chunk

    def walk(self) -> Iterator[Node]:
        """Every node of the pipeline once, inputs first."""
        seen: set[Node] = set()

        def visit(node: Node) -> Iterator[Node]:
            if node not in seen:
                seen.add(node)
                for child in node.parts:
                    yield from visit(child)
                yield node

        return visit(self)

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for an index that was made only to answer `len`."""
        return {name: value for name, value in vars(self).items() if name != "addressable"}

    def over(self: N, *inputs: Node) -> N:
        """The same op on other inputs."""
        return self if inputs == self.inputs else dataclasses.replace(self, inputs=inputs)

    @cached_property
    def addressable(self) -> Node:
        """The same pipeline, with every source that a scan can index made indexed."""
        return self.over(*(child.addressable for child in self.inputs))


class Measured:
    """A cursor whose time and output are billed to its op."""

    __slots__ = ("_cursor", "_gauge", "_meter", "close")

    def __init__(self, cursor: Cursor, gauge: Gauge, meter: Meter) -> None:
        self._cursor, self._gauge, self._meter = cursor, gauge, meter
        self.close = cursor.close

    def __iter__(self) -> Measured:
        return self

    def __next__(self) -> Chunk:
        previous = self._meter.switch(self._gauge)
        try:
            chunk = next(self._cursor)
        finally:
            self._meter.switch(previous)
        self._gauge.tally.elements += len(chunk)
        return chunk


class Pipeline:
    """What ops need to know of a Dataset."""

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("make a Dataset with Dataset.from_source, Dataset.range or the like")
        if not (node.name is None or isinstance(node.name, str)):
            raise TypeError(f"name must be a str, not {node.name!r}")
        node.check()
        self._node = node


def known_spec(node: Node) -> Any:
    """The node's element spec if it can be told without running anything, else None."""
    return node.spec(known_spec)


def limit_of(cardinality: int) -> int:
    """An index that no element of an indexed node reaches."""
    return MAX_LENGTH if cardinality == INFINITE else cardinality
