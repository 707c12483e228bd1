"""The ways in which a chunk holds its elements. All of them give back exactly what was put in."""

from __future__ import annotations

import gc
import math
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from operator import attrgetter, countOf
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mploader.data.columns.deferred import Concatenation, Copy, Fill, Reshaped, sliced
from mploader.data.columns.offsets import joined_offsets, rows_in_runs
from mploader.data.columns.offsets import offsets_of as offsets_of
from mploader.data.elements import tensors
from mploader.data.elements.copying import IMMUTABLE, NotPlain, plain_copy
from mploader.data.elements.sizes import size_of
from mploader.data.elements.structure import Layout, types_of

if TYPE_CHECKING:
    from mploader.data.columns.padding import Padding

Array = NDArray[Any]
Indices = NDArray[np.int64]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Join = Callable[[Sequence["Column"]], "Column"]

# What the rows of a Dense column are. Any other row type is the name of a torch dtype.
ARRAYS, SCALARS, PYTHON = "<arrays>", "<numpy scalars>", "<python scalars>"
_NUMPY_ROWS = frozenset({ARRAYS, SCALARS, PYTHON})

PLAIN_KEYS = frozenset({str, int, bytes})
_DEFER_FROM_BYTES = _WORTH_A_COPY_BYTES = 1 << 16
_LEAST_PENDING_ROWS = 256
PLAIN_NUMBERS = frozenset(np.dtype(code).num for code in "?bBhHiIlLqQefdFD")
_nbytes = attrgetter("nbytes")
_LONG_RUN = 128
"""From this length on, copying runs one by one beats picking their values by index."""


class Column:
    """Not an ABC, which would make every `isinstance` on a field several times as slow."""

    __slots__ = ()

    def __len__(self) -> int:
        raise NotImplementedError

    def rows(self) -> list[Any]:
        """The elements. They may share memory with the column."""
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Column:
        raise NotImplementedError

    def take(self, indices: Indices) -> Column:
        """The elements at `indices`. Arrays are copied, perhaps later; objects are not."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """An estimate of the memory held."""
        raise NotImplementedError

    @property
    def kind(self) -> object:
        """Equal for columns that `concat` can join level by level."""
        return Rows

    def concat(self, others: Sequence[Any], join: Join) -> Column:
        """This and other columns of its kind in a row. `join` does that for columns of any kinds."""
        return Rows(list(chain.from_iterable(column.rows() for column in (self, *others))))

    def stack(self, size: int, padding: Padding | None = None) -> Column | None:
        """A batch of each `size` rows, if its values lie as those batches would have them."""
        return None

    def copy(self) -> Column:
        """One that no change to this one's rows can reach. Raises `NotPlain` unless that is cheap."""
        self._check_small()
        return Rows([plain_copy(row, strict=True) for row in self.rows()])

    def _check_small(self) -> None:
        if self.nbytes > _WORTH_A_COPY_BYTES * len(self):
            raise NotPlain

    def materialized(self, allocate: Allocate) -> Column:
        """The same column, with copies that were put off made into memory from `allocate`."""
        return self


class Rows(Column):
    """A plain list. `row_bytes` spares a walk through its items, where their size is known."""

    __slots__ = ("items", "row_bytes")

    def __init__(self, items: list[Any], row_bytes: int = 0) -> None:
        self.items, self.row_bytes = items, row_bytes

    def __len__(self) -> int:
        return len(self.items)

    def rows(self) -> list[Any]:
        return self.items

    def slice(self, start: int, stop: int) -> Column:
        return Rows(self.items[start:stop])

    def take(self, indices: Indices) -> Column:
        items = self.items
        return Rows([items[index] for index in indices.tolist()])

    @property
    def nbytes(self) -> int:
        if not self.row_bytes:
            self.row_bytes = -(-size_of(self.items) // max(1, len(self.items)))
        return self.row_bytes * len(self.items)

    def copy(self) -> Column:
        kinds = types_of(self.items)
        if kinds <= IMMUTABLE:
            return self
        if kinds == {dict} and IMMUTABLE.issuperset(map(type, gc.get_referents(*self.items))):
            return Rows(list(map(dict.copy, self.items)))
        return super().copy()


class Dense(Column):
    """One array, with a row per element.

    A copy that makes a large column is put off until its destination is known, so that a batch is
    stacked straight into shared memory. Slicing, taking and joining put it off further.
    """

    __slots__ = ("_array", "_fill", "dtype", "row_type", "shape")

    def __init__(self, array: Array, row_type: str) -> None:
        self._array = array
        self._fill: Fill | None = None
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype[Any] = array.dtype
        self.row_type = row_type

    @staticmethod
    def filled(shape: tuple[int, ...], dtype: np.dtype[Any], row_type: str, fill: Fill) -> Dense:
        """A column whose values `fill` writes, now or later."""
        if math.prod(shape) * dtype.itemsize < _DEFER_FROM_BYTES:
            fill(array := np.empty(shape, dtype))
            return Dense(array, row_type)
        column = object.__new__(Dense)
        column.shape, column.dtype, column.row_type, column._fill = shape, dtype, row_type, fill
        return column

    @staticmethod
    def copy_of(array: Array, row_type: str) -> Dense:
        """For an array that stays as it is."""
        return Dense.filled(array.shape, array.dtype, row_type, Copy(array))

    def _with_rows(self, count: int, fill: Fill) -> Dense:
        return Dense.filled((count, *self.shape[1:]), self.dtype, self.row_type, fill)

    @property
    def array(self) -> Array:
        if self._fill is not None:
            self._array, self._fill = self.materialized(np.empty)._array, None
        return self._array

    def materialized(self, allocate: Allocate) -> Dense:
        if self._fill is None:
            return self
        array = allocate(self.shape, self.dtype)
        self._fill(array)
        return Dense(array, self.row_type)

    def write(self, out: Array) -> None:
        """Puts the values into `out`, a contiguous array of the same size."""
        if self._fill is None:
            out.reshape(self.shape)[...] = self._array
        else:
            self._fill(out.reshape(self.shape))

    def reshaped(self, shape: tuple[int, ...]) -> Dense:
        """The same values with the leading axes split or merged."""
        if (row_type := self.row_type) in _NUMPY_ROWS:
            row_type = ARRAYS if len(shape) > 1 else SCALARS
        if self._fill is None:
            return Dense(self._array.reshape(shape), row_type)
        return Dense.filled(shape, self.dtype, row_type, Reshaped(self._fill, self.shape, shape[0]))

    @property
    def holds_tensors(self) -> bool:
        return self.row_type not in _NUMPY_ROWS

    def whole(self, array: Array) -> Any:
        """`array` as the kind of array, NumPy's or torch's, that this column holds."""
        return tensors.as_tensor(array, self.row_type) if self.holds_tensors else array

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self) -> list[Any]:
        array = self._array if self._fill is None else self.array
        if self.row_type == PYTHON:
            return array.tolist()  # type: ignore[no-any-return]
        if (self.row_type == ARRAYS and array.ndim > 1) or self.row_type == SCALARS:
            # An iteration ends in an exception, which takes as long as several rows do.
            return list(array.flat if array.ndim == 1 else islice(array, len(array)))
        # Tensors cut from one tensor would share its storage, and torch.save writes all of that.
        return [self.whole(array[row, ...]) for row in range(len(array))]

    def slice(self, start: int, stop: int) -> Column:
        if stop - start == self.shape[0]:
            return self
        if self._fill is None:
            return Dense(self._array[start:stop], self.row_type)
        if (fill := sliced(self._fill, start, stop)) is not None:
            return self._with_rows(stop - start, fill)
        return Dense(self.array[start:stop], self.row_type)

    def take(self, indices: Indices) -> Column:
        whole = self._fill if type(self._fill) is Copy else Copy(self.array)
        return self._with_rows(len(indices), whole.take(indices))

    def take_runs(self, starts: Indices, stops: Indices) -> Dense:
        whole = self._fill if type(self._fill) is Copy and self._fill.picks is None else None
        array = self.array if whole is None else whole.array
        runs = [array[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        return self._with_rows(int((stops - starts).sum()), partial(np.concatenate, runs, 0))

    @property
    def nbytes(self) -> int:
        size = math.prod(self.shape)
        if self.dtype.kind == "O" and size and self._fill is None:
            return size * size_of(self._array.flat[0])
        return size * self.dtype.itemsize

    @property
    def kind(self) -> object:
        return self.row_type, self.dtype, self.shape[1:]

    def concat(self, others: Sequence[Dense], join: Join) -> Column:
        columns = self, *others
        arrays = [column._array for column in columns if column._fill is None]
        if len(arrays) == len(columns) and sum(map(_nbytes, arrays)) < _DEFER_FROM_BYTES:
            return Dense(np.concatenate(arrays, dtype=self.dtype), self.row_type)
        parts = [(len(column), column._fill or Copy(column._array)) for column in columns]
        return self._with_rows(sum(map(len, columns)), Concatenation(parts))

    def stack(self, size: int, padding: Padding | None = None) -> Column | None:
        rest = self.shape[1:]
        if not rest and self.dtype.kind in "USOT":  # Single strings become objects.
            return None
        changes_dtype = padding and rest and padding.dtype_for(self.dtype) is not self.dtype
        if changes_dtype or (padding and not padding.to_longest):
            return None
        return self.reshaped((self.shape[0] // size, size, *rest))

    def copy(self) -> Column:
        if self.row_type in (PYTHON, SCALARS):
            return self
        self._check_small()
        return super().copy() if self.dtype.hasobject else Dense(self.array.copy(), self.row_type)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        array: Any = self.array
        if (
            protocol < 5
            or self.dtype.num not in PLAIN_NUMBERS
            or not (array.size and array.flags.carray)
        ):
            return Dense, (array, self.row_type)
        # In half the time of NumPy's own way, which counts with a thousand fields.
        return _over, (pickle.PickleBuffer(array), self.shape, self.dtype, self.row_type)


def _over(memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], row_type: str) -> Dense:
    return Dense(np.ndarray(shape, dtype, memory), row_type)


class RaggedColumn(Column):
    """Runs of another column's rows: row i covers `offsets[i]` to `offsets[i + 1]`.

    Each run is an array if `as_arrays`, when `values` must be dense, and otherwise a list.
    """

    __slots__ = ("as_arrays", "offsets", "values")

    def __init__(self, values: Column, offsets: Indices, as_arrays: bool = True) -> None:
        self.values = values
        self.offsets = offsets
        self.as_arrays = as_arrays

    @property
    def dense(self) -> Dense:
        assert isinstance(self.values, Dense)
        return self.values

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def rows(self) -> list[Any]:
        values = self.values
        source = values.array if self.as_arrays and isinstance(values, Dense) else values.rows()
        return [source[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def slice(self, start: int, stop: int) -> Column:
        offsets = self.offsets[start : stop + 1]
        first = int(offsets[0])
        values = self.values.slice(first, int(offsets[-1]))
        return RaggedColumn(values, offsets - first, self.as_arrays)

    def take(self, indices: Indices) -> Column:
        starts, stops = self.offsets.take(indices), self.offsets[1:].take(indices)
        values, offsets = self.values, offsets_of(stops - starts)
        if len(indices) * _LONG_RUN < offsets[-1] and isinstance(values, Dense):
            return RaggedColumn(values.take_runs(starts, stops), offsets, self.as_arrays)
        return RaggedColumn(values.take(rows_in_runs(starts, offsets)), offsets, self.as_arrays)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def materialized(self, allocate: Allocate) -> Column:
        return RaggedColumn(self.values.materialized(allocate), self.offsets, self.as_arrays)

    @property
    def kind(self) -> object:
        return RaggedColumn, self.as_arrays and self.values.kind

    def concat(self, others: Sequence[RaggedColumn], join: Join) -> Column:
        columns = [self, *others]
        offsets = joined_offsets([column.offsets for column in columns])
        return RaggedColumn(join([column.values for column in columns]), offsets, self.as_arrays)

    def copy(self) -> Column:
        if not self.as_arrays:
            return RaggedColumn(self.values.copy(), self.offsets, False)
        self._check_small()
        return RaggedColumn(Dense(self.dense.array.copy(), self.dense.row_type), self.offsets)


class Record(Column):
    """Elements of one structure, with a column per field.

    A `take` of many of its rows only notes them in `selection`. Further takes and slices work on
    that, once for all fields, so that a filter and a shuffle come to one gather.
    """

    __slots__ = ("_fields", "count", "layout", "selection")

    def __init__(self, layout: Layout, fields: Sequence[Column], count: int) -> None:
        self.layout = layout
        self._fields = fields
        self.count = count
        self.selection: tuple[Record, Indices] | None = None

    def _selecting(self, rows: Indices) -> Record:
        record = Record(self.layout, (), len(rows))
        record.selection = self, rows
        return record

    @property
    def fields(self) -> Sequence[Column]:
        if self.selection is not None:
            base, rows = self.selection
            self._fields, self.selection = [field.take(rows) for field in base.fields], None
        return self._fields

    @property
    def is_dense(self) -> bool:
        """Whether every field is one array, so that none need be converted or searched for nulls."""
        base = self if self.selection is None else self.selection[0]
        return countOf(map(type, base._fields), Dense) == len(base._fields)

    def map(self, fn: Callable[[Column], Column], count: int) -> Record:
        return Record(self.layout, [fn(field) for field in self.fields], count)

    def __len__(self) -> int:
        return self.count

    def rows(self) -> list[Any]:
        return self.layout.build_each([field.rows() for field in self.fields], self.count)

    def slice(self, start: int, stop: int) -> Column:
        if self.selection is not None:
            return self.selection[0]._selecting(self.selection[1][start:stop])
        fields = [field.slice(start, stop) for field in self._fields]
        return Record(self.layout, fields, stop - start)

    def take(self, indices: Indices) -> Column:
        if self.selection is not None:
            return self.selection[0].take(self.selection[1][indices])
        # A few rows must not keep all the others in memory.
        if len(indices) >= max(_LEAST_PENDING_ROWS, self.count // 2):
            return self._selecting(indices)
        return Record(self.layout, [field.take(indices) for field in self._fields], len(indices))

    @property
    def nbytes(self) -> int:
        if self.selection is not None:
            return self.selection[0].nbytes * self.count // self.selection[0].count
        return sum([field.nbytes for field in self._fields])

    def materialized(self, allocate: Allocate) -> Column:
        return self.map(lambda field: field.materialized(allocate), self.count)

    @property
    def kind(self) -> object:
        keys = self.layout.keys
        if countOf(map(type, keys), str) == len(keys):
            return self.layout
        return self.layout, *(type(key) if type(key) in PLAIN_KEYS else id(key) for key in keys)

    def concat(self, others: Sequence[Record], join: Join) -> Column:
        fields = zip(self.fields, *(other.fields for other in others), strict=True)
        return Record(self.layout, list(map(join, fields)), self.count + sum(map(len, others)))

    def copy(self) -> Column:
        return self.map(lambda field: field.copy(), self.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.layout, self.fields, self.count)
