"""Rows from one file of a store."""

import mmap
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import arrow_of
from mploader.data.columns.convert import concat
from mploader.data.columns.types import Array, Column, Dense, Indices, Record
from mploader.io import recent
from mploader.io.files import File
from mploader.store.format.classes import Classes
from mploader.store.format.decode import (
    decode,
    has_rows_of_one_size,
    is_view,
    own_rows_of,
    scattered_rows,
)
from mploader.store.format.part import Part, check_batch, elements_in, schema_of

_FEW_ROWS = 8
"""With fewer from a batch on average, rows are copied one by one."""


class _Batch(NamedTuple):
    array: Any
    view: Column | None


class _Mapped(NamedTuple):
    memory: mmap.mmap
    batches: dict[int, _Batch]


class _Addresses:
    """Where each field of each batch lies in a file whose rows all have one size.

    With those, one call copies a field's rows out of any number of batches.
    """

    def __init__(self, batches: int) -> None:
        self.known = np.zeros(batches, bool)
        self._starts: list[Indices] = []
        self._sample: Column | None = None

    def note(self, number: int, view: Column, memory: mmap.mmap) -> None:
        base = _address(np.frombuffer(memory, np.uint8))
        starts = [_address(field.array) - base for field in _fields(view)]
        if self._sample is None:
            self._starts = [np.zeros(len(self.known), np.int64) for _ in starts]
            self._sample = own_rows_of(view, np.arange(1))
        for table, start in zip(self._starts, starts, strict=True):
            table[number] = start
        self.known[number] = True

    def take(self, memory: mmap.mmap, numbers: Indices, offsets: Indices) -> Column:
        tables = iter(self._starts)

        def taken(sample: Any) -> Column:
            if isinstance(sample, Record):
                return sample.map(taken, len(numbers))
            size = sample.array.nbytes
            at_each_byte = np.ndarray(len(memory) - size + 1, f"V{size}", memory, 0, 1)
            values = at_each_byte[next(tables)[numbers] + offsets * size].view(sample.dtype)
            return Dense(values.reshape(-1, *sample.shape[1:]), sample.row_type)

        return taken(self._sample)


def _fields(column: Any) -> list[Dense]:
    if isinstance(column, Record):
        return [each for field in column.fields for each in _fields(field)]
    return [column]


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class PartReader:
    """A mapped file has each batch checked the first time that it is used; any other, every time."""

    def __init__(self, file: File, part: Part, classes: Classes, may_map: bool) -> None:
        self.file, self.part, self._classes = file, part, classes
        self._may_map = may_map and file.system.is_local and part.compression is None
        self._schema, self._is_view = schema_of(part), is_view(part.encoding)
        self._checked = bytearray(len(part.crcs))
        is_even = self._may_map and has_rows_of_one_size(part.encoding)
        self._addresses = _Addresses(len(part.crcs)) if is_even else None

    def take(self, rows: Indices) -> Column:
        if self._addresses is not None:
            return self._take_by_address(self._addresses, rows)
        if (np.diff(rows) < 0).any():
            order = np.argsort(rows)
            return self.take(rows[order]).take(np.argsort(order))
        numbers, offsets = np.divmod(rows, self.part.rows_per_batch)
        used, firsts = np.unique(numbers, return_index=True)
        batches = self._mapped(used.tolist()) if self._may_map else self._read(used.tolist())
        if self._is_view and len(rows) < _FEW_ROWS * len(used):
            views = dict(zip(used.tolist(), (batch.view for batch in batches), strict=True))
            return scattered_rows([views[number] for number in numbers.tolist()], offsets.tolist())
        return concat(list(map(self._take, batches, np.split(offsets, firsts[1:]))))

    def _take_by_address(self, addresses: _Addresses, rows: Indices) -> Column:
        numbers, offsets = np.divmod(rows, self.part.rows_per_batch)
        memory = self._mapping().memory
        if not (known := addresses.known[numbers]).all():
            for number in np.unique(numbers[~known]).tolist():
                view = self._batch_in(memory, number).view
                assert view is not None
                addresses.note(number, view, memory)
        return addresses.take(memory, numbers, offsets)

    def _take(self, batch: _Batch, offsets: Indices) -> Column:
        if batch.view is not None:
            return own_rows_of(batch.view, offsets)
        column = decode(batch.array.take(arrow_of(offsets)), self.part.encoding, self._classes)
        return own_rows_of(column, np.arange(len(offsets)))

    def _opened(self, data: Any) -> _Batch:
        array = elements_in(self.part, self._schema, data)
        return _Batch(
            array, decode(array, self.part.encoding, self._classes) if self._is_view else None
        )

    def _mapping(self) -> _Mapped:
        mapping = recent.descriptors.get(self, None, lambda: _Mapped(self.file.mapped(), {}))
        self.file.check_if_there()
        return mapping

    def _batch_in(self, memory: mmap.mmap, number: int) -> _Batch:
        start, end = self.part.offsets[number : number + 2]
        if not self._checked[number]:
            check_batch(self.part, number, memory[start:end])
            self._checked[number] = True
        return self._opened(memoryview(memory)[start:end])

    def _mapped(self, numbers: list[int]) -> list[_Batch]:
        memory, kept = self._mapping()
        for number in numbers:
            if number not in kept:
                kept[number] = self._batch_in(memory, number)
        return [kept[number] for number in numbers]

    def _read(self, numbers: list[int]) -> list[_Batch]:
        offsets = self.part.offsets
        pieces = self.file.read_ranges(
            [offsets[n] for n in numbers], [offsets[n + 1] for n in numbers]
        )
        for number, data in zip(numbers, pieces, strict=True):
            check_batch(self.part, number, data)
        return list(map(self._opened, pieces))
