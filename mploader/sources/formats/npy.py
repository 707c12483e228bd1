"""`from_npy`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mploader.columns.types import ARRAYS, SCALARS, Column, Dense, Indices, Rows
from mploader.elements.spec import Spec, common
from mploader.errors import SourceError
from mploader.graph import Chunk, Context, Failure, Request
from mploader.graph.chunk import merge
from mploader.graph.node import Indexed, Node, SpecOf
from mploader.sources.file_source import FileSource
from mploader.sources.io.compression import compression_hint
from mploader.sources.io.damage import Damage, source_error
from mploader.sources.io.files import ByteStream, File
from mploader.sources.records.format import Decoder, Format, RawRecords, grouped
from mploader.sources.records.stream import from_records

_MAPS_KEPT = 16


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _read_header(data: ByteStream, mappable: bool) -> _Header:
    head = data.read(8)
    readers: dict[int, Any] = {
        1: np.lib.format.read_array_header_1_0,
        2: np.lib.format.read_array_header_2_0,
    }
    if len(head) < 8 or not head.startswith(np.lib.format.MAGIC_PREFIX) or head[6] not in readers:
        raise Damage(compression_hint(head) or "it is not an .npy file of version 1 or 2")
    shape, fortran, dtype = readers[head[6]](data)
    if not shape or dtype.hasobject:
        raise Damage("it holds a scalar or pickled objects, and not rows")
    if fortran and not mappable:
        raise Damage("it is in Fortran order, whose rows can be read only from a plain local file")
    return _Header(shape, fortran, dtype, data.offset)


def from_npy(files: tuple[File, ...], max_record_bytes: int, name: str | None) -> Node:
    if any(file.compression for file in files):
        return from_records(files, StreamedNpy(max_record_bytes=max_record_bytes), name)
    return Npy(file_list=files, headers=tuple(map(_header_or_error, files)), name=name)


def _header_or_error(file: File) -> _Header | str:
    try:
        with file.open() as data:
            header = _read_header(data, file.system.is_local)
        if header.fortran and _whole_rows(file, header) < header.shape[0]:
            raise Damage("the file is cut off")
    except Exception as error:
        return str(source_error(file, error))
    return header


def _whole_rows(file: File, header: _Header | str) -> int:
    if isinstance(header, str):
        return 0
    if not header.row_bytes:
        return header.shape[0]
    return min(header.shape[0], (file.size - header.offset) // header.row_bytes)


class Npy(FileSource, Indexed):
    """A file that is unreadable or cut off has one failure in place of its missing rows."""

    kind = "from_npy"
    shown = ("files", "count")

    headers: tuple[_Header | str, ...]

    @property
    def count(self) -> int:
        return self.cardinality

    @cached_property
    def _firsts(self) -> Indices:
        counts = [
            1 if isinstance(header, str) else min(header.shape[0], _whole_rows(file, header) + 1)
            for file, header in zip(self.file_list, self.headers, strict=True)
        ]
        return np.cumsum([0, *counts])

    @cached_property
    def cardinality(self) -> int:
        return int(self._firsts[-1])

    def spec(self, of: SpecOf) -> Any:
        return common(
            [None if isinstance(h, str) else Spec(h.shape[1:], h.dtype) for h in self.headers]
        )

    def get(self, request: Request, context: Context) -> Chunk:
        owners = np.searchsorted(self._firsts, request.indices, side="right") - 1
        keys, parts = request.keys(context), []
        for index in np.unique(owners).tolist():
            here = np.flatnonzero(owners == index)
            column, failed = self._rows(index, request.indices[here] - self._firsts[index], context)
            parts.append(Chunk(column, keys[here], request.indices[here], failed=failed))
        return merge(parts, owners)

    def _rows(self, index: int, rows: Indices, context: Context) -> tuple[Column, bool]:
        file, header = self.file_list[index], self.headers[index]
        if isinstance(header, str):
            return Rows([Failure(SourceError(header))] * len(rows)), True
        whole = _whole_rows(file, header)
        try:
            present = self._read(index, header, whole, rows[rows < whole], context)
        except Exception as error:
            return Rows(
                [Failure(source_error(f"{file}, row {row + 1}", error)) for row in rows]
            ), True
        if len(present) == len(rows):
            return present, False
        missing = Damage(f"the file is cut off; its header promises {header.shape[0]:,} rows")
        failure = Failure(source_error(f"{file}, row {whole + 1}", missing))
        found = iter(present.rows())
        return Rows([next(found) if row < whole else failure for row in rows]), True

    def _read(
        self, index: int, header: _Header, whole: int, rows: Indices, context: Context
    ) -> Column:
        file, maps = self.file_list[index], context.op(self).memo
        form, shape = ARRAYS if len(header.shape) > 1 else SCALARS, header.shape[1:]
        if not (len(rows) and header.row_bytes):
            return Dense(np.empty((len(rows), *shape), header.dtype), form)
        if not file.system.is_local:
            # One request for each run of neighbouring rows.
            cuts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
            starts = header.offset + rows[cuts] * header.row_bytes
            ends = starts + np.diff(cuts, append=len(rows)) * header.row_bytes
            data = bytearray().join(file.read_ranges(starts.tolist(), ends.tolist()))
            return Dense(np.frombuffer(data, header.dtype).reshape(len(rows), *shape), form)
        if index not in maps:
            if len(maps) >= _MAPS_KEPT:  # Each map holds a descriptor.
                del maps[next(iter(maps))]
            order: Any = "F" if header.fortran else "C"
            with file.raw():
                maps[index] = np.memmap(
                    file.path, header.dtype, "r", header.offset, (whole, *shape), order
                )
        return Dense(np.asarray(maps[index]), form).take(rows)


@dataclass(frozen=True, kw_only=True)
class StreamedNpy(Format):
    """Compressed files, which cannot be mapped."""

    kind = "from_npy"
    unit = "row"

    def can_seek(self, file: File) -> bool:
        return False

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        return grouped(self._rows(data))

    def _rows(self, data: ByteStream) -> Iterator[tuple[Any, int, int]]:
        header = _read_header(data, mappable=False)
        size = header.row_bytes
        if size > self.max_record_bytes:
            raise self.too_large()
        for row in range(header.shape[0]):
            array = np.ndarray(
                header.shape[1:], header.dtype, bytearray(data.exactly(size, "a row"))
            )
            yield array[()], row * max(1, size), (row + 1) * max(1, size)
        data.read(1)  # Reaching the end is what checks the compressor's checksum.

    def decoder(self, file: File) -> Decoder:
        return Decoder(lambda row: row)
