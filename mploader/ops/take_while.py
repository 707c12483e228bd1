"""`take_while`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mploader.core.calls import Function, test_each
from mploader.core.cursor import Cursor, Reader
from mploader.core.kernel import Kernel, Transformed
from mploader.core.node import SpecOf
from mploader.core.scope import Scope
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TakeWhile(Kernel):
    """Any split may find the end. The exchange heeds the first that does, and drops the rest."""

    kind = "take_while"

    predicate: Function

    @property
    def function(self) -> Any:
        return self.predicate

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        run, pace = scope.run, scope.op(self).gauge.pace
        with Reader(source) as reader:
            while chunk := (yield from reader.read(run.size(pace))):
                began = run.clock()
                chunk, verdicts = test_each(self, scope, chunk, self.predicate)
                pace.record(len(chunk), run.clock() - began, 0, run.chunk_bytes)
                if not verdicts.all():
                    yield chunk.slice(0, int(verdicts.argmin()))
                    return True
                yield chunk
        return None
