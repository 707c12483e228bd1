"""The tables and columns of pandas and Arrow, as `from_tensor_slices` takes them."""

import sys
from typing import Any

import numpy as np

from mploader.data.columns.convert import concat
from mploader.data.columns.from_arrow import from_arrow
from mploader.data.columns.types import Dense, Rows


def from_table_library(leaf: Any) -> Any:
    """A table as a dict of columns, and a column as an array or a list. Other leaves stay."""
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas is not None and isinstance(leaf, pandas.DataFrame):
        return _by_name(list(leaf.columns), [column for _, column in leaf.items()])
    if pandas is not None and isinstance(
        leaf, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return _pandas_column(pandas.Series(leaf, copy=False))
    if arrow is not None and isinstance(leaf, (arrow.Table, arrow.RecordBatch)):
        return _by_name(leaf.schema.names, leaf.columns)
    if arrow is not None and isinstance(leaf, (arrow.Array, arrow.ChunkedArray)):
        pieces = leaf.chunks if isinstance(leaf, arrow.ChunkedArray) else [leaf]
        column = concat([from_arrow(piece) for piece in pieces if len(piece)] or [Rows([])])
        return column.array if isinstance(column, Dense) else column.rows()
    return leaf


def _by_name(names: list[Any], columns: list[Any]) -> dict[Any, Any]:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"the table has several columns called {twice!r}; rename or drop them")
    return dict(zip(names, map(from_table_library, columns), strict=True))


def _pandas_column(series: Any) -> Any:
    """By position, whatever its index. Only NumPy's own dtypes keep NaN and NaT; others give None."""
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    if not series.hasnans and hasattr(series.dtype, "numpy_dtype") and series.dtype.kind in "biuf":
        return series.to_numpy(series.dtype.numpy_dtype)
    return series.astype(object).where(series.notna(), None).tolist()
