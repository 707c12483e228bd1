"""torch's default collation, as a column that is stacked straight into shared memory."""

from typing import Any

from torch.utils.data import default_collate

from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import Column, Dense, Record, Rows
from mploader.data.elements import tensors
from mploader.data.elements.structure import Layout
from mploader.torch import internals


def is_default(samples: Any, collate_fn: Any) -> bool:
    return collate_fn is default_collate and type(samples) is list and internals.has_stock_rules()


def as_default(samples: list[Any]) -> Column:
    """A column of one row, which is what `default_collate(samples)` returns."""
    return _as_torch_would(to_columns(Rows(samples), keep_order=False))


def _as_torch_would(column: Column, gather: type = list) -> Column:
    """torch leaves text in whatever gathered it: a list, or a tuple if it came out of a tuple."""
    if isinstance(column, Dense) and (column.holds_tensors or tensors.torch_has(column.dtype)):
        batch = column.reshaped((1, *column.shape))
        batch.row_type = column.row_type if column.holds_tensors else column.dtype.name
        return batch
    if isinstance(column, Record) and issubclass(column.layout.kind, (tuple, dict)):
        kind, keys = column.layout
        fields = [
            _as_torch_would(field, tuple if issubclass(kind, tuple) else list)
            for field in column.fields
        ]
        return Record(Layout(list if kind is tuple else kind, keys), fields, 1)
    return Rows([default_collate(gather(column.rows()))])
