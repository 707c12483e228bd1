"""Rows from one file of a store."""

import mmap
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import arrow_of
from mploader.data.columns.convert import concat
from mploader.data.columns.types import Column, Indices
from mploader.io import recent
from mploader.io.files import File
from mploader.store.format.classes import Classes
from mploader.store.format.decode import decode, is_view, own_rows_of, scattered_rows
from mploader.store.format.part import Part, check_batch, elements_in, schema_of

_FEW_ROWS = 8
"""With fewer from a batch on average, rows are copied one by one."""


class _Batch(NamedTuple):
    array: Any
    view: Column | None


class _Mapped(NamedTuple):
    memory: mmap.mmap
    batches: dict[int, _Batch]


class PartReader:
    """A mapped file has each batch checked the first time that it is used; any other, every time."""

    def __init__(self, file: File, part: Part, classes: Classes, may_map: bool) -> None:
        self.file, self.part, self._classes = file, part, classes
        self._may_map = may_map and file.system.is_local and part.compression is None
        self._schema, self._is_view = schema_of(part), is_view(part.encoding)
        self._checked = bytearray(len(part.crcs))

    def take(self, rows: Indices) -> Column:
        """`rows` must rise or repeat."""
        numbers, offsets = np.divmod(rows, self.part.rows_per_batch)
        used, firsts = np.unique(numbers, return_index=True)
        batches = self._mapped(used.tolist()) if self._may_map else self._read(used.tolist())
        if self._is_view and len(rows) < _FEW_ROWS * len(used):
            views = dict(zip(used.tolist(), (batch.view for batch in batches), strict=True))
            return scattered_rows([views[number] for number in numbers.tolist()], offsets.tolist())
        return concat(list(map(self._take, batches, np.split(offsets, firsts[1:]))))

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

    def _mapped(self, numbers: list[int]) -> list[_Batch]:
        memory, kept = recent.descriptors.get(self, None, lambda: _Mapped(self.file.mapped(), {}))
        self.file.check_if_there()
        for number in numbers:
            if number not in kept:
                start, end = self.part.offsets[number : number + 2]
                if not self._checked[number]:
                    check_batch(self.part, number, memory[start:end])
                    self._checked[number] = True
                kept[number] = self._opened(memoryview(memory)[start:end])
        return [kept[number] for number in numbers]

    def _read(self, numbers: list[int]) -> list[_Batch]:
        offsets = self.part.offsets
        pieces = self.file.read_ranges(
            [offsets[n] for n in numbers], [offsets[n + 1] for n in numbers]
        )
        for number, data in zip(numbers, pieces, strict=True):
            check_batch(self.part, number, data)
        return list(map(self._opened, pieces))
