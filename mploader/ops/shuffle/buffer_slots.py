"""Where a shuffle buffer keeps its elements: as columns wherever they come as columns."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mploader.data.columns.arrow import as_objects
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.copying import detached_rows, own_objects
from mploader.data.columns.types import Array, Column, Dense, Indices, Record, Rows

# Larger rows go out as they are, since copying them again costs more than an object does.
_LARGE_ROW_BYTES = 1 << 13


class Slots(Protocol):
    """Numbered slots, as many as are used. Each holds its own copy of an element."""

    def put(self, slots: Indices, column: Column) -> "Slots":
        """Fills empty slots. Returns the slots to use from now on, which are others if need be."""

    def pop(self, slots: Indices) -> Column:
        """Empties them."""


def new_slots(column: Column, used: Callable[[], Indices]) -> Slots:
    """One that suits such a column. `used` tells which slots were full before the current `put`."""
    if isinstance(column, Record):
        return _Fields(column, used)
    if isinstance(column, Rows) or column.nbytes > _LARGE_ROW_BYTES * len(column):
        return _Objects()
    return (
        _Array(column, used)
        if isinstance(column, Dense) and not column.dtype.hasobject
        else _Segments()
    )


def grown(array: Array, slots: Indices) -> Array:
    """The array, or a longer copy that has these slots."""
    if (needed := int(slots.max(initial=-1)) + 1) <= len(array):
        return array
    longer = np.zeros((max(needed, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class _Objects:
    def __init__(self) -> None:
        self._objects: Array = np.zeros(0, object)

    def put(self, slots: Indices, column: Column) -> Slots:
        self._objects = grown(self._objects, slots)
        self._objects[slots] = as_objects(detached_rows(column))
        return self

    def pop(self, slots: Indices) -> Column:
        rows = self._objects[slots].tolist()
        self._objects[slots] = None
        return Rows(rows)


class _Uniform:
    """Holds columns of one kind, and gives way to other slots when it meets a second."""

    def __init__(self, model: Column, used: Callable[[], Indices]) -> None:
        self._kind, self._used = model.kind, used

    def _put(self, slots: Indices, column: Any) -> None:
        raise NotImplementedError

    def pop(self, slots: Indices) -> Column:
        raise NotImplementedError

    def put(self, slots: Indices, column: Column) -> Slots:
        if column.kind != self._kind and (column := to_columns(column)).kind != self._kind:
            is_columnar = isinstance(self, _Array) and isinstance(
                new_slots(column, self._used), (_Array, _Segments)
            )
            other: Slots = _Segments() if is_columnar else _Objects()
            if len(used := self._used()):
                other = other.put(used, self.pop(used))
            return other.put(slots, column)
        self._put(slots, column)
        return self


class _Array(_Uniform):
    def __init__(self, model: Dense, used: Callable[[], Indices]) -> None:
        super().__init__(model, used)
        self._array, self._row_type = np.zeros((0, *model.shape[1:]), model.dtype), model.row_type

    def _put(self, slots: Indices, column: Dense) -> None:
        self._array = grown(self._array, slots)
        self._array[slots] = column.array

    def pop(self, slots: Indices) -> Column:
        return Dense(self._array.take(slots, axis=0, mode="clip"), self._row_type)


class _Fields(_Uniform):
    def __init__(self, model: Record, used: Callable[[], Indices]) -> None:
        super().__init__(model, used)
        self._layout, self._fields = (
            model.layout,
            [new_slots(field, used) for field in model.fields],
        )

    def _put(self, slots: Indices, column: Record) -> None:
        pairs = zip(self._fields, column.fields, strict=True)
        self._fields = [own.put(slots, field) for own, field in pairs]

    def pop(self, slots: Indices) -> Column:
        return Record(self._layout, [own.pop(slots) for own in self._fields], len(slots))


class _Segment(NamedTuple):
    start: int
    """The number of its first row, among those of all segments."""
    column: Column
    slots: Indices


class _Segments:
    """For rows of varying size, which cannot be overwritten in place.

    What is put becomes a new segment. One that is not much shorter than the one before is joined to
    that, without the rows that have left. So there are few, and each row is copied a few times.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._rows: Indices = np.zeros(0, np.int64)
        """For each slot, the number of its row, or -1."""

    def put(self, slots: Indices, column: Column) -> Slots:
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
        self._rows = grown(self._rows, slots)
        self._rows[slots] = start + np.arange(len(slots))
        return self

    def pop(self, slots: Indices) -> Column:
        rows, parts = self._rows[slots], list[Column]()
        self._rows[slots] = -1
        order, taken = np.empty_like(rows), 0
        for start, column, _ in self._segments:
            if len(here := np.flatnonzero((rows >= start) & (rows < start + len(column)))):
                parts.append(column.take(rows[here] - start))
                order[here], taken = np.arange(taken, taken + len(here)), taken + len(here)
        return parts[0] if len(parts) == 1 else concat(parts).take(order)
