"""What is known of a batch's fields before any row is seen, and so where a null has no place."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.nullable import Nullable
from mploader.data.columns.padding import Mismatch
from mploader.data.columns.types import Array, Column, Dense, Record, Rows
from mploader.data.elements.spec import Spec
from mploader.data.elements.structure import Layout, layout_of

NULL_ADVICE = (
    "replace it in an earlier map, or drop its row with filter (if it comes from Parquet, "
    "from_parquet also takes fill_nulls= and columns=)"
)


class Form(NamedTuple):
    """What is known of a field before any row is seen."""

    schema: Any = None
    dense: tuple[Hashable, ...] | bool = ()
    """The names of the fields below it whose rows are stacked, or True for all."""
    path: str = "element"

    def fields(self, layout: Layout) -> Iterator[Form]:
        own = layout_of(self.schema)
        schemas = dict(zip(own.keys, own.children(self.schema), strict=True)) if own else {}
        for key, name in zip(layout.keys, layout.names, strict=True):
            dense = self.dense is True or key in (self.dense or ()) or name in (self.dense or ())
            yield Form(schemas.get(key), dense or self.dense, layout.path(self.path, key))

    @property
    def is_stacked(self) -> bool:
        return self.dense is True or (
            isinstance(self.schema, Spec) and None not in self.schema.shape
        )

    @property
    def takes_nulls(self) -> bool:
        """Only an array of objects or of times can hold one."""
        if isinstance(self.schema, Spec):
            return not self.schema.shape and self.has_dtype("OMm")
        return self.schema is None

    @property
    def holds_times(self) -> bool:
        return self.has_dtype("Mm")

    def has_dtype(self, kinds: str) -> bool:
        dtype = self.schema.dtype if isinstance(self.schema, Spec) else None
        return isinstance(dtype, np.dtype) and dtype.kind in kinds

    def empty_row(self) -> Array:
        """What an empty list stands for."""
        return np.empty(0, self.schema.dtype if self.has_dtype("OMm") else np.int64)


UNKNOWN_FORM = Form()


def null_error(path: str) -> Mismatch:
    return Mismatch(
        f"{path} has a null, which an array of numbers or rows cannot hold; {NULL_ADVICE}"
    )


def find_nulls(column: Column, form: Form) -> dict[int, str]:
    """The rows that have a null where the schema allows none, each with the path of such a field."""
    found: dict[int, str] = {}
    if type(column) is Dense or (type(column) is Record and column.is_dense) or form.takes_nulls:
        return found
    if isinstance(column, Record):
        for field, own in zip(column.fields, form.fields(column.layout), strict=True):
            found = find_nulls(field, own) | found
    elif isinstance(column, Nullable):
        found = find_nulls(column.values, form)
        found |= dict.fromkeys(np.flatnonzero(~column.valid).tolist(), form.path)
    elif isinstance(column, Rows):
        found = {
            row: path for row, item in enumerate(column.items) if (path := null_in(item, form))
        }
    return found


def null_in(value: Any, form: Form, any_field: bool = False) -> str | None:
    if value is None:
        return form.path if any_field or not form.takes_nulls else None
    if (layout := layout_of(value)) is not None:
        pairs = zip(layout.children(value), form.fields(layout), strict=True)
        return next(filter(None, (null_in(child, own, any_field) for child, own in pairs)), None)
    if type(value) is list and isinstance(form.schema, Spec) and form.schema.dtype != object:
        return next(filter(None, (null_in(item, form) for item in value)), None)
    return None
