"""Turning lists of elements into columns, and joining columns, wherever that loses nothing."""

import gc
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, cycle
from operator import attrgetter, countOf, is_, itemgetter
from typing import Any

import numpy as np

from mploader.data.columns.nullable import Nullable
from mploader.data.columns.types import (
    ARRAYS,
    PLAIN_KEYS,
    PLAIN_NUMBERS,
    PYTHON,
    SCALARS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements import tensors
from mploader.data.elements.structure import layout_of, rebuilds_exactly, types_of

_PYTHON_DTYPES: dict[type, type] = {int: np.int64, float: np.float64, bool: np.bool_}
_MOST_LEVELS = 24
_MANY_TO_ONE = 4
LARGE_ROW_BYTES = 1 << 14
_SMALL_ROW_BYTES = 1 << 10
_shape, _dtype, _fortran = map(attrgetter, ("shape", "dtype", "flags.fnc"))


def to_columns(column: Column, *, keep_order: bool = True, levels: int = _MOST_LEVELS) -> Column:
    """The same elements, as columnar as they allow, down to so many `levels` of structure.

    Without `keep_order`, arrays in Fortran order may come back in C order.
    """
    if not levels or type(column) is Dense or (type(column) is Record and column.is_dense):
        return column
    below = partial(to_columns, keep_order=keep_order, levels=levels - 1)
    if isinstance(column, Record):
        return column.map(below, len(column))
    if isinstance(column, RaggedColumn) and not column.as_arrays:
        return RaggedColumn(below(column.values), column.offsets, False)
    if isinstance(column, RaggedColumn):
        return _if_even(column)
    if isinstance(column, Nullable):
        return below(column.values) if column.valid.all() else column
    kinds = types_of(column.items) if isinstance(column, Rows) else set()
    if len(kinds) == 1:
        return (
            _from_alike(column.rows(), keep_order) or _from_records(column.rows(), below) or column
        )
    if len(kinds) == 2 and type(None) in kinds:
        return _with_nulls(column.rows()) or column
    return column


def _if_even(column: RaggedColumn) -> Column:
    count, values = len(column), column.dense
    length, rest = divmod(len(values), max(1, count))
    if rest or not count or (np.diff(column.offsets) != length).any():
        return column
    return values.reshaped((count, length, *values.shape[1:]))


def as_ragged(column: Column) -> RaggedColumn | None:
    """A column whose rows are NumPy arrays with a first axis, as runs along that."""
    if isinstance(column, Dense) and column.row_type == ARRAYS and len(column.shape) > 1:
        count, length, *rest = column.shape
        values = Dense(column.array.reshape(count * length, *rest), ARRAYS)
        return RaggedColumn(values, np.arange(count + 1) * length)
    return column if isinstance(column, RaggedColumn) and column.as_arrays else None


def _with_nulls(items: list[Any]) -> Column | None:
    sample = next(item for item in items if item is not None)
    if not isinstance(sample, (int, float, np.generic)):
        return None
    values = _from_alike([sample if item is None else item for item in items], True)
    return values and Nullable(values, np.array([item is not None for item in items]))


def _from_alike(items: list[Any], keep_order: bool) -> Column | None:
    first = items[0]
    kind = type(first)
    if kind is np.ndarray:
        if keep_order and first.ndim > 1 and any(map(_fortran, items)):
            return None
        return _from_arrays(items, ARRAYS)
    if kind in _PYTHON_DTYPES:
        try:
            return Dense(np.fromiter(items, _PYTHON_DTYPES[kind], len(items)), PYTHON)
        except OverflowError:
            return None
    if isinstance(first, np.generic):
        if first.dtype.num in PLAIN_NUMBERS:  # Joining their bytes is the quickest.
            return Dense(np.ndarray(len(items), first.dtype, bytearray().join(items)), SCALARS)
        numeric = first.dtype.kind in "biufc"
        return Dense(np.fromiter(items, first.dtype, len(items)), SCALARS) if numeric else None
    if tensors.is_tensor(first):
        if not all(map(tensors.is_plain_tensor, items)) or len(set(map(_dtype, items))) > 1:
            return None
        if keep_order and not all(item.is_contiguous() for item in items):
            return None
        return _from_arrays(list(map(tensors.as_array, items)), tensors.dtype_name(first))
    return None


def _from_records(items: list[Any], convert: Callable[[Column], Column]) -> Column | None:
    layout = layout_of(items[0])
    if layout is None:
        return None
    kind, keys = type(items[0]), layout.keys
    if kind is tuple:
        alike = len(set(map(len, items))) == 1
    elif kind is dict:
        alike = _all_have_keys(items, keys)
    else:
        alike = all(layout_of(item) == layout and rebuilds_exactly(layout, item) for item in items)
        alike = alike and (not issubclass(kind, dict) or _all_have_keys(items, keys))
    if not alike:
        return None
    getter: Any = itemgetter if issubclass(kind, (tuple, dict)) else attrgetter
    fields = [convert(Rows(list(map(getter(key), items)))) for key in keys]
    return Record(layout, fields, len(items))


def _all_have_keys(items: list[Any], keys: tuple[Any, ...]) -> bool:
    """Equal keys are not enough: 1, 1.0 and True are equal."""
    found = list(chain.from_iterable(items))
    if len(found) != len(keys) * len(items):
        return False
    # The collector is shown a dict's keys beside its values, unless all are of the type str.
    is_plain = type(items[0]) is dict and len(gc.get_referents(*items)) == len(found)
    if is_plain or PLAIN_KEYS.issuperset(map(type, found)):
        return found == list(keys) * len(items)
    return all(map(is_, found, cycle(keys)))


def _from_arrays(arrays: list[Array], row_type: str) -> Column | None:
    first = arrays[0]
    dtype = first.dtype
    if dtype.hasobject:
        return None
    if first.ndim == 1 and not [a for a in arrays if a.ndim != 1 or a.dtype is not dtype]:
        lengths = list(map(len, arrays))
        even = lengths.count(len(first)) == len(arrays)
    elif countOf(map(_dtype, arrays), dtype) < len(arrays):
        return None
    else:
        shapes = set(map(_shape, arrays))
        even = len(shapes) == 1
        if not even and (() in shapes or len({shape[1:] for shape in shapes}) > 1):
            return None
        lengths = [] if even else list(map(len, arrays))
    if even:
        return _joined(arrays, (len(arrays), *first.shape), row_type)
    if row_type != ARRAYS:
        return None
    offsets = offsets_of(lengths)
    return RaggedColumn(_joined(arrays, (int(offsets[-1]), *first.shape[1:]), ARRAYS), offsets)


def _joined(arrays: list[Array], shape: tuple[int, ...], row_type: str) -> Dense:
    dtype = arrays[0].dtype
    if math.prod(shape) * dtype.itemsize <= _SMALL_ROW_BYTES * len(arrays):
        # Several times as fast as np.concatenate. Doing it now frees the pieces while they are in cache.
        pieces: list[Any] = arrays
        try:
            memory = bytearray().join(pieces)
        except TypeError:  # One is not contiguous.
            memory = bytearray().join(map(np.ndarray.tobytes, pieces))
        return Dense(np.ndarray(shape, dtype, memory), row_type)
    return Dense.filled(shape, dtype, row_type, partial(_concatenate, arrays))


def _concatenate(arrays: list[Array], out: Array) -> None:
    if not arrays[0].ndim:
        arrays = [array[None] for array in arrays]
    np.concatenate(arrays, out=out.reshape(-1, *arrays[0].shape[1:]))


def concat(columns: Sequence[Column]) -> Column:
    """The columns one after another."""
    if len(columns) == 1:
        return columns[0]
    if len(set(map(type, columns))) > 1:
        columns = _in_one_class(columns)
    first, *others = columns
    kind = first.kind
    for other in others:
        if other.kind != kind:
            return Column.concat(first, others, concat)
    return first.concat(others, concat)


def _in_one_class(columns: Sequence[Column]) -> Sequence[Column]:
    """As far as that loses nothing, and is cheap."""
    count = sum(map(len, columns))
    if 0 < sum(len(column) for column in columns if type(column) is Rows) < count // _MANY_TO_ONE:
        columns = [to_columns(column) if type(column) is Rows else column for column in columns]
    classes = set(map(type, columns))
    if Nullable in classes and Rows not in classes:
        return [c if type(c) is Nullable else Nullable(c, np.ones(len(c), bool)) for c in columns]
    if classes == {Dense, RaggedColumn}:
        return [as_ragged(column) or column for column in columns]
    return columns


def concat_to_take_from(columns: Sequence[Column]) -> Column:
    """As `concat`. Rows that a filter has dropped are joined too, which is cheaper than to gather twice."""
    bases, picks, count = [], [], 0
    if not any(type(column) is Record and column.selection for column in columns):
        return concat(columns)
    for column in columns:
        rows = np.arange(len(column))
        if type(column) is Record and column.selection is not None:
            base, selected = column.selection
            first, last = int(selected.min()), int(selected.max())
            if last - first < 2 * len(selected):
                column, rows = base.slice(first, last + 1), selected - first
        bases.append(column)
        picks.append(rows + count)
        count += len(column)
    return concat(bases).take(np.concatenate(picks))


def concat_in_order(columns: Sequence[Column], order: Indices) -> Column:
    """`concat(columns).take(order)`, for an order that names no row twice."""
    if columns[0].nbytes >= LARGE_ROW_BYTES * len(columns[0]):
        # Reordering views of large rows is free, and copying them twice is not.
        columns = [Rows(column.rows()) for column in columns]
    return concat(columns).take(order)
