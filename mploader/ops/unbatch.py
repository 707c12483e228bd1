"""`unbatch`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.core import slicing
from mploader.core.calls import call_each
from mploader.core.chunk import Chunk
from mploader.core.columns import ARRAYS, SCALARS, Column, Dense, Ragged, Record, Rows
from mploader.core.failure import Failure
from mploader.core.kernel import Kernel, children
from mploader.core.keys import Indices
from mploader.core.node import SpecOf, known_spec
from mploader.core.ownership import own
from mploader.core.packing import concat, pack
from mploader.core.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Unbatch(Kernel):
    kind = "unbatch"
    expands = True

    def spec(self, of: SpecOf) -> Any:
        spec = of(self.input)
        return None if spec is None else slicing.sliced_spec(spec)

    def check(self) -> None:
        known_spec(self)

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        rows = np.arange(len(chunk))
        merged = _merge_axes(pack(chunk.column))
        if merged is not None:
            return children(chunk, merged[0], rows, merged[1])
        sliced = call_each(self, scope, chunk, lambda _: _slices, unpack=False)
        parts = [Rows([part]) if type(part) is Failure else part for part in sliced.column.rows()]
        counts = np.array([len(part) for part in parts])
        result = children(chunk, concat(parts), rows, counts)
        result.failed = sliced.failed
        return result


def _slices(element: Any) -> Column:
    return slicing.slices(own(element))


def _merge_axes(column: Column) -> tuple[Column, Indices] | None:
    """The slices of all rows and the number from each, if that takes no work per element."""
    if isinstance(column, Dense) and len(column.shape) > 1 and not column.dtype.hasobject:
        count, size, *rest = column.shape
        return column.reshaped((count * size, *rest)), np.full(count, size)
    if isinstance(column, Ragged) and isinstance(column.values, Dense) and column.as_arrays:
        values = column.values.array
        return Dense(values, ARRAYS if values.ndim > 1 else SCALARS), np.diff(column.offsets)
    if isinstance(column, Record) and column.fields:
        fields = [merged for merged in map(_merge_axes, column.fields) if merged is not None]
        if len(fields) == len(column.fields):
            counts = fields[0][1]
            if all(np.array_equal(counts, other) for _, other in fields):
                return Record(
                    column.layout, [field for field, _ in fields], int(counts.sum())
                ), counts
    return None
