"""Columns with nulls, which keep their other values as a column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.data.columns.types import Allocate, Array, Column, Indices, Join


class Nullable(Column):
    """Another column's rows, but None wherever `valid` is false."""

    __slots__ = ("valid", "values")

    def __init__(self, values: Column, valid: Array) -> None:
        self.values = values
        self.valid = valid

    def __len__(self) -> int:
        return len(self.valid)

    def rows(self) -> list[Any]:
        rows = list(self.values.rows())
        for row in np.flatnonzero(~self.valid).tolist():
            rows[row] = None
        return rows

    def slice(self, start: int, stop: int) -> Column:
        return Nullable(self.values.slice(start, stop), self.valid[start:stop])

    def take(self, indices: Indices) -> Column:
        return Nullable(self.values.take(indices), self.valid[indices])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + len(self)

    def materialized(self, allocate: Allocate) -> Column:
        return Nullable(self.values.materialized(allocate), self.valid)

    @property
    def kind(self) -> object:
        return Nullable

    def concat(self, others: Sequence[Nullable], join: Join) -> Column:
        columns = [self, *others]
        valid = np.concatenate([column.valid for column in columns])
        return Nullable(join([column.values for column in columns]), valid)

    def copy(self) -> Column:
        return Nullable(self.values.copy(), self.valid)
