"""`scan`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from mploader.core import trail
from mploader.core.calls import Function, call_each
from mploader.core.chunk import EMPTY
from mploader.core.cursor import Chunks, Cursor, Reader
from mploader.core.errors import ElementTypeError
from mploader.core.failure import preview
from mploader.core.kernel import Delegating, Kernel, Transformed
from mploader.core.ownership import own
from mploader.core.scope import Scope
from mploader.core.trail import Mark, Position
from mploader.ops.carry import CarryCodec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScanSteps(Kernel):
    """Runs the function over one chunk. Its inner position is `[carry]`, as of a chunk's end."""

    kind = "scan"
    expands = True

    fn: Function

    @property
    def function(self) -> Any:
        return self.fn

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        run, pace = scope.run, scope.op(self).gauge.pace
        (carry,) = own(inner)

        def step(element: Any) -> Any:
            nonlocal carry
            result = self.fn(carry, element)
            if not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise ElementTypeError(
                    f"scan_func must return (state, output), not {preview(result)}"
                )
            carry = result[0]
            return own(result[1])  # It is often the state itself, which may be changed in place.

        with Reader(source) as reader:
            while chunk := (yield from reader.read(run.size(pace))):
                began = run.clock()
                chunk = call_each(self, scope, chunk, lambda _: step, unpack=False)
                pace.record(len(chunk), run.clock() - began, chunk.nbytes, run.chunk_bytes)
                yield chunk.along(trail.listed(chunk.trail, trail.fixed([own(carry)])))
        return None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scan(Delegating):
    """Its position is `[input position, carry there, elements before that, elements since]`.

    If the carry cannot be saved, that input position is the start.
    """

    kind = "scan order"
    split_is = "one chunk at a time, with the state"

    initial: Any

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def stream(self, scope: Scope, position: Position) -> Chunks:
        codec = CarryCodec(self.initial)
        start, saved, count, skip = position or (None, None, 0, 0)
        carry = self.initial if saved is None else codec.decode(saved)
        with self.input.read(scope, start) as reader:
            mark = reader.mark
            while chunk := (yield from reader.read()):
                done = 0
                with self.delegate(chunk, scope, [carry]) as steps:
                    while part := (yield from steps.read()):
                        state = partial(_position, codec, mark, carry, count)
                        dropped = min(skip, len(part))
                        yield part.along(trail.stepped(state)).slice(dropped, len(part)) or EMPTY
                        done, count, skip = done + len(part), count + len(part), skip - dropped
                        if (end := steps.mark()) is None or end[1] is None:
                            return  # A worker has failed for good, and the carry is lost.
                        mark, (carry,) = partial(chunk.trail, done - 1, True), end[1]


def _position(codec: CarryCodec, mark: Mark, carry: Any, count: int, rows: int) -> Position:
    saved = codec.encode(carry)
    return [None, None, 0, count + rows] if saved is None else [mark(), saved, count, rows]
