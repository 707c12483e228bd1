"""`ignore_errors`."""

import copy
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.data.columns.types import Rows
from mploader.errors import ElementError
from mploader.graph import (
    Chunk,
    Chunks,
    Context,
    Failure,
    Position,
    Request,
    Started,
    positions,
    then,
)
from mploader.graph.failure import Severity
from mploader.graph.node import Indexed, Stream, Traits, is_endless
from mploader.ops.needs_index import not_indexed
from mploader.order import hashing
from mploader.order.constants import REPLACEMENT_TRIES


class IgnoreErrors(Stream):
    """Its position is the input's position and the number of failures dropped before it.

    The limit is not part of the fingerprint, so a run that has hit it can resume with a higher one.
    """

    kind = "ignore_errors"
    traits = Traits(keeps_elements=True)
    runs_in_lanes = True

    limit: int | None
    whole_batches: bool = False
    too_large: bool = False

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, dropped = position or (None, 0)

        def with_count(chunk: Chunk) -> Chunk:
            return chunk.at(positions.listed(chunk.positions, positions.fixed(dropped)))

        with context.read(self.input, start) as reader:
            while (yield from reader.fill()):
                if not reader.peek().failed:
                    yield with_count(reader.take(reader.available))
                    continue
                chunk, first = reader.take(reader.available), 0
                for row, failure in [*chunk.failures().items(), (len(chunk), None)]:
                    counted = with_count(chunk)
                    good = counted.slice(first, row)
                    yield good.holding(good.column)
                    first = row + 1
                    if failure is None:
                        break
                    if not _is_skippable(self, failure):
                        yield counted.slice(row, first).failing({0: _passed_on(self, failure)})
                    elif self.limit is not None and dropped >= self.limit:
                        remark = f"after {self.label} had skipped its limit of {self.limit}"
                        yield counted.slice(row, first).failing({0: failure.noting(remark)})
                    else:
                        dropped += 1
                        context.report_skipped(failure)


class ReplaceErrors(Indexed):
    """A stand-in takes the failed element's key, so that random ops do not repeat themselves."""

    kind = "ignore_errors"
    shown = ("replace",)
    traits = Traits(keeps_elements=True, keeps_length=True)
    replace: ClassVar[bool] = True

    whole_batches: bool = False
    too_large: bool = False

    def check(self) -> None:
        if not self.input.indexed:
            raise not_indexed(self.input, "ignore_errors(replace=True)", "leave out replace")
        if is_endless(self):
            raise ValueError("replace=True needs a finite dataset; move it before repeat()")

    def get(self, request: Request, context: Context) -> Started:
        started = context.start(self.input, request)
        return then(lambda chunk: self._replaced(chunk, request, context), started)

    def _replaced(self, chunk: Chunk, request: Request, context: Context) -> Chunk:
        found = chunk.failures()
        failures = {row: f for row, f in found.items() if _is_skippable(self, f)}
        chunk = chunk.failing(
            {r: _passed_on(self, f) for r, f in found.items() if r not in failures}
        )
        if not failures:
            return chunk
        elements, origins = list(chunk.column.rows()), chunk.origins.copy()
        rows = np.array(list(failures))
        for attempt in range(REPLACEMENT_TRIES):
            draws = hashing.digest(attempt, request.indices[rows]) % np.uint64(self.cardinality)
            others = context.fetch(self.input, request.select(rows, draws.view(np.int64)))
            for row, other, origin in zip(
                rows.tolist(), others.column.rows(), others.origins, strict=True
            ):
                if not (type(other) is Failure and _is_skippable(self, other)):
                    elements[row], origins[row] = other, origin
                    context.report_skipped(failures.pop(row))
            if not len(rows := np.array(list(failures))):
                break
        for row, failure in failures.items():
            elements[row] = failure.noting(
                f"and so did {REPLACEMENT_TRIES} that {self.label} tried instead"
            )
        failed = any(type(element) is Failure for element in elements)
        return Chunk(Rows(elements), chunk.keys, origins, failed=failed, members=chunk.members)


def _is_skippable(op: IgnoreErrors | ReplaceErrors, failure: Failure) -> bool:
    if failure.is_too_large and not op.too_large:
        return False
    return failure.severity is Severity.ELEMENT and (op.whole_batches or not failure.costs_batch)


def _passed_on(op: IgnoreErrors | ReplaceErrors, failure: Failure) -> Failure:
    """With the reason that it is not skipped."""
    if failure.is_too_large and not op.too_large:
        return failure.noting(f"and {op.label} skips such a record only with too_large=True")
    if failure.severity is Severity.ELEMENT:
        refusal = copy.copy(failure)
        refusal.error = ElementError(
            f"{op.label} would lose a whole batch for {type(failure.error).__name__}: "
            f"{failure.error}. Put ignore_errors, and the work that can fail, before the batch is "
            "made, or pass whole_batches=True"
        )
        refusal.error.__cause__ = failure.error
        return refusal
    if failure.severity is Severity.UNSKIPPABLE:
        return failure.noting(f"and {op.label} does not skip it, since the data may be sound")
    return failure
