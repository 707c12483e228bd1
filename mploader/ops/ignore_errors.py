"""`ignore_errors`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mploader.core import trail
from mploader.core.cursor import Chunks
from mploader.core.node import Node, SpecOf
from mploader.core.scope import Scope
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IgnoreErrors(Node):
    """Its position is the input's position and the number of failures dropped before it.

    The limit is not part of the fingerprint, so a run that has hit it can resume with a higher one.
    """

    kind = "ignore_errors"

    limit: int | None

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        start, dropped = position or (None, 0)
        with self.input.read(scope, start) as reader:
            while chunk := (yield from reader.read()):
                first = 0
                for row, failure in [*chunk.failures().items(), (len(chunk), None)]:
                    counted = chunk.along(trail.listed(chunk.trail, trail.fixed(dropped)))
                    good = counted.slice(first, row)
                    yield good.holding(good.column)
                    first = row + 1
                    if failure is None:
                        break
                    if failure.fatal:
                        yield counted.slice(row, first)
                    elif self.limit is not None and dropped >= self.limit:
                        remark = f"after {self.label} had skipped its limit of {self.limit}"
                        yield counted.slice(row, first).failing({0: failure.noting(remark)})
                    else:
                        dropped += 1
                        scope.run.skipped.append(str(failure))
