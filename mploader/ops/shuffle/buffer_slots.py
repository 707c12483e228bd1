"""Where a shuffle buffer keeps its elements: as columns wherever they come as columns."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from mploader.data.columns.arrow import as_objects
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.copying import detached_rows, own_objects
from mploader.data.columns.types import Array, Column, Dense, Indices, Record, Rows

# Larger rows go out as they are, since copying them again costs more than an object does.
_LARGE_ROW_BYTES = 1 << 13


class Swap(NamedTuple):
    """Elements enter some empty slots, and then those of others, or of the same, leave."""

    entering: Indices
    leaving: Indices
    slot_count: int
    used: Callable[[], Indices]
    """Tells which slots were full before."""


class Slots:
    """Numbered slots, as many as are used. Each holds its own copy of an element."""

    def swap(self, swap: Swap, column: Column) -> tuple["Slots", Column]:
        """The slots to use from now on, which are others if need be, and the elements that leave."""
        self.put(swap.entering, column, swap.slot_count)
        return self, self.pop(swap.leaving)

    def put(self, slots: Indices, column: Any, slot_count: int) -> None:
        raise NotImplementedError

    def pop(self, slots: Indices) -> Column:
        raise NotImplementedError


def new_slots(column: Column) -> Slots:
    """Those that suit such a column."""
    if isinstance(column, Record):
        return _Fields(column)
    if isinstance(column, Rows) or column.nbytes > _LARGE_ROW_BYTES * len(column):
        return _Objects()
    is_plain = isinstance(column, Dense) and not column.dtype.hasobject
    return _Array(cast(Dense, column)) if is_plain else _Segments()


def grown(array: Array, length: int) -> Array:
    """The array, or a longer copy if it is shorter than that."""
    if length <= len(array):
        return array
    longer = np.zeros((max(length, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class ArraySlots:
    """A row of one array for each slot."""

    def __init__(self, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self.array: Array = np.zeros((0, *shape), dtype)

    def exchange(self, swap: Swap, values: Array) -> Array:
        """The gather comes straight after the writes, which have brought the array into the cache."""
        self.array = grown(self.array, swap.slot_count)
        self.array[swap.entering] = values
        return self.take(swap.leaving)

    def take(self, slots: Indices) -> Array:
        return self.array.take(slots, axis=0, mode="wrap")


class _Objects(Slots):
    def __init__(self) -> None:
        self._objects: Array = np.zeros(0, object)

    def put(self, slots: Indices, column: Column, slot_count: int) -> None:
        self._objects = grown(self._objects, slot_count)
        self._objects[slots] = as_objects(detached_rows(column))

    def pop(self, slots: Indices) -> Column:
        rows = self._objects[slots].tolist()
        self._objects[slots] = None
        return Rows(rows)


class _Uniform(Slots):
    """Holds columns of one kind, and gives way to other slots when it meets a second."""

    def __init__(self, model: Column) -> None:
        self._kind = model.kind

    def swap(self, swap: Swap, column: Column) -> tuple[Slots, Column]:
        if column.kind == self._kind or (column := to_columns(column)).kind == self._kind:
            return self, self._swap_alike(swap, column)
        is_columnar = isinstance(self, _Array) and isinstance(
            new_slots(column), (_Array, _Segments)
        )
        other: Slots = _Segments() if is_columnar else _Objects()
        if len(used := swap.used()):
            other.put(used, self.pop(used), swap.slot_count)
        return other.swap(swap, column)

    def _swap_alike(self, swap: Swap, column: Any) -> Column:
        raise NotImplementedError


class _Array(_Uniform):
    def __init__(self, model: Dense) -> None:
        super().__init__(model)
        self._rows, self._row_type = ArraySlots(model.dtype, model.shape[1:]), model.row_type

    def _swap_alike(self, swap: Swap, column: Dense) -> Column:
        return Dense(self._rows.exchange(swap, column.array), self._row_type)

    def pop(self, slots: Indices) -> Column:
        return Dense(self._rows.take(slots), self._row_type)


class _Fields(_Uniform):
    def __init__(self, model: Record) -> None:
        super().__init__(model)
        self._layout, self._fields = model.layout, list(map(new_slots, model.fields))

    def _swap_alike(self, swap: Swap, column: Record) -> Column:
        pairs = zip(self._fields, column.fields, strict=True)
        swapped = [own.swap(swap, field) for own, field in pairs]
        self._fields = [own for own, _ in swapped]
        return Record(self._layout, [left for _, left in swapped], len(swap.leaving))

    def pop(self, slots: Indices) -> Column:
        return Record(self._layout, [own.pop(slots) for own in self._fields], len(slots))


class _Segment(NamedTuple):
    start: int
    """The number of its first row, among those of all segments."""
    column: Column
    slots: Indices


class _Segments(Slots):
    """For rows of varying size, which cannot be overwritten in place.

    What is put becomes a new segment. One that is not much shorter than the one before is joined to
    that, without the rows that have left. So there are few, and each row is copied a few times.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._rows: Indices = np.zeros(0, np.int64)
        """For each slot, the number of its row, or -1."""

    def put(self, slots: Indices, column: Column, slot_count: int) -> None:
        segments, parts = (
            self._segments,
            [(own_objects(column.take(np.arange(len(column)))), slots)],
        )
        start, count = segments[-1].start + len(segments[-1].slots) if segments else 0, len(slots)
        while segments and len(segments[-1].slots) <= 2 * count:
            start, older, its_slots = segments.pop()
            live = np.flatnonzero(self._rows[its_slots] == start + np.arange(len(its_slots)))
            if len(live):
                parts.insert(0, (older.take(live), its_slots[live]))
            count += len(its_slots)
        slots = np.concatenate([each for _, each in parts])
        segments.append(
            _Segment(start, concat([each for each, _ in parts]).materialized(np.empty), slots)
        )
        self._rows = grown(self._rows, slot_count)
        self._rows[slots] = start + np.arange(len(slots))

    def pop(self, slots: Indices) -> Column:
        rows, parts = self._rows[slots], list[Column]()
        self._rows[slots] = -1
        order, taken = np.empty_like(rows), 0
        for start, column, _ in self._segments:
            if len(here := np.flatnonzero((rows >= start) & (rows < start + len(column)))):
                parts.append(column.take(rows[here] - start))
                order[here], taken = np.arange(taken, taken + len(here)), taken + len(here)
        if len(parts) <= 1:
            return parts[0] if parts else Rows([])
        return concat(parts).take(order)
