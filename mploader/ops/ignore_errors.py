"""`ignore_errors`."""

from typing import Any

from mploader.graph import Chunks, Context, Position, positions
from mploader.graph.failure import Severity
from mploader.graph.node import Stream, Traits
from mploader.graph.position_shapes import COUNT


class IgnoreErrors(Stream):
    """Its position is the input's position and the number of failures dropped before it.

    The limit is not part of the fingerprint, so a run that has hit it can resume with a higher one.
    """

    kind = "ignore_errors"
    traits = Traits(keeps_elements=True)

    limit: int | None

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, dropped = position or (None, 0)
        with context.read(self.input, start) as reader:
            while chunk := (yield from reader.read()):
                first = 0
                for row, failure in [*chunk.failures().items(), (len(chunk), None)]:
                    counted = chunk.at(positions.listed(chunk.positions, positions.fixed(dropped)))
                    good = counted.slice(first, row)
                    yield good.holding(good.column)
                    first = row + 1
                    if failure is None:
                        break
                    if failure.severity > Severity.ELEMENT:
                        yield counted.slice(row, first)
                    elif self.limit is not None and dropped >= self.limit:
                        remark = f"after {self.label} had skipped its limit of {self.limit}"
                        yield counted.slice(row, first).failing({0: failure.noting(remark)})
                    else:
                        dropped += 1
                        context.report_skipped(failure)
