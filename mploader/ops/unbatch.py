"""`unbatch`."""

from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, optional
from mploader.checkpoint.replay.checks import Check
from mploader.checkpoint.replay.expanded import Runs, compare_first, expanded
from mploader.checkpoint.replay.members import words_of
from mploader.checkpoint.replay.record import PIECES
from mploader.data.columns import unstack
from mploader.data.columns.arrow import TextColumn
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.types import (
    ARRAYS,
    SCALARS,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
)
from mploader.data.elements.copying import own
from mploader.data.elements.depth import with_whole_stack
from mploader.data.elements.ragged import Ragged
from mploader.errors import ElementError
from mploader.functions.calls import call_each
from mploader.graph import Chunk, Context, Failure, Position, Reader, lineage
from mploader.graph.kernel import Kernel, Transformed, in_steps
from mploader.graph.node import SpecOf, Traits, known_spec
from mploader.terminal import printable


class Unbatch(Kernel):
    kind = "unbatch"
    traits = Traits(expands=True)
    runs_in_lanes = replays = True

    def spec(self, of: SpecOf) -> Any:
        spec = of(self.input)
        return None if spec is None else unstack.sliced_spec(spec)

    def check(self) -> None:
        if (spec := known_spec(self.input)) is None:
            return
        try:
            unstack.sliced_spec(spec)
        except ElementError as error:
            raise ElementError(
                printable(
                    f"{self.label} cannot cut the elements of {self.input.label}, which are {spec}: "
                    f"{error}. Every field must be a batch of the same length"
                )
            ) from None

    def position_shape(self, position: Position) -> Any:
        return [self.input, optional(COUNT)]

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        check = Check(self.label, inner)

        def rest_of(chunk: Chunk) -> Chunk:
            column, counts, failed = self._sliced(chunk, context)
            compare_first(check, chunk, counts[0])
            runs = Runs.whole(counts, counts)
            slices = expanded(
                PIECES, chunk, words_of(chunk), column, runs, context.op(self).is_replayed
            )
            slices = lineage.of_slices(self, context, slices, chunk, counts)
            slices.failed, delivered, check.own = failed, check.own or 0, None
            return slices.after_replay(delivered)

        return check.guarding(in_steps(self, reader, context, rest_of))

    def _sliced(self, chunk: Chunk, context: Context) -> tuple[Column, Indices, bool]:
        """The slices, how many each element has, and whether some are failures."""
        if (merged := _merge_axes(to_columns(chunk.column))) is not None:
            return *merged, False
        sliced = call_each(self, context, chunk, _slices, unpack=False)
        parts = [Rows([part]) if type(part) is Failure else part for part in sliced.column.rows()]
        return concat(parts), np.array([len(part) for part in parts]), sliced.failed


def _slices(element: Any) -> Column:
    return with_whole_stack(lambda: _shallow(unstack.slices(own(element))))


def _shallow(column: Column) -> Column:
    """Other ops count on columns having few levels."""
    nested = isinstance(column, Record) and any(type(field) is Record for field in column.fields)
    return Rows(column.rows()) if nested else column


def _merge_axes(column: Column) -> tuple[Column, Indices] | None:
    """The slices of all rows and the number from each, if that takes no work per element."""
    if isinstance(column, Dense) and len(column.shape) > 1 and not column.dtype.hasobject:
        count, size, *rest = column.shape
        return column.reshaped((count * size, *rest)), np.full(count, size)
    if isinstance(column, RaggedColumn) and isinstance(column.values, Dense) and column.as_arrays:
        values = column.values.array
        return Dense(values, ARRAYS if values.ndim > 1 else SCALARS), np.diff(column.offsets)
    if isinstance(column, TextColumn) and column.batch_size:
        return column.in_batches(0), np.full(len(column), column.batch_size)
    if isinstance(column, Record) and column.fields and column.layout.kind is not Ragged:
        fields = [merged for merged in map(_merge_axes, column.fields) if merged is not None]
        if len(fields) == len(column.fields):
            counts = fields[0][1]
            if all(np.array_equal(counts, other) for _, other in fields):
                columns = [field for field, _ in fields]
                return Record(column.layout, columns, int(counts.sum())), counts
    return None
