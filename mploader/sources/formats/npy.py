"""`from_npy`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mploader.data.columns.types import ARRAYS, SCALARS, Array, Column, Dense, Indices, Rows, gather
from mploader.data.elements.spec import Spec, common
from mploader.errors import SourceError
from mploader.graph import Context, Failure
from mploader.graph.node import Node, SpecOf
from mploader.io import recent
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, lasting, reaching, source_error, source_failure
from mploader.io.files import File
from mploader.io.local_file import check_size, mapped
from mploader.io.remote.access import side_by_side
from mploader.sources.file_source import RowFiles, read_spans
from mploader.sources.formats.npy_header import NpyHeader, read_npy_header
from mploader.sources.records.format import Decoder, Format, RawRecords, Remark, grouped
from mploader.sources.records.stream import from_records

_SURPLUS = (
    "there is more in it than its header promises, which is left out. If numpy.save was called "
    "on it several times, give each array a file of its own."
)


def from_npy(files: tuple[File, ...], max_record_bytes: int, name: str | None) -> Node:
    if any(file.compression for file in files):
        return from_records(files, StreamedNpy(max_record_bytes=max_record_bytes), name)
    return Npy(file_list=files, headers=tuple(side_by_side(_header_or_error, files)), name=name)


def _header_or_error(file: File) -> NpyHeader | str:
    try:
        with file.open() as data:
            header = read_npy_header(data, file.system.is_local)
        if header.fortran and _whole_rows(file, header) < header.shape[0]:
            raise Damage("the file is cut off")
    except Exception as error:
        return str(lasting(file, error))
    return header


def _whole_rows(file: File, header: NpyHeader | str) -> int:
    if isinstance(header, str):
        return 0
    if not header.row_bytes:
        return header.shape[0]
    return min(header.shape[0], (file.size - header.offset) // header.row_bytes)


class Npy(RowFiles):
    """A file that is unreadable or cut off has one failure in place of its missing rows."""

    kind = "from_npy"

    headers: tuple[NpyHeader | str, ...]

    def row_counts(self) -> list[int]:
        return [
            1 if isinstance(header, str) else min(header.shape[0], _whole_rows(file, header) + 1)
            for file, header in zip(self.file_list, self.headers, strict=True)
        ]

    def spec(self, of: SpecOf) -> Any:
        return common(
            [None if isinstance(h, str) else Spec(h.shape[1:], h.dtype) for h in self.headers]
        )

    @property
    def row_bytes(self) -> int:
        return max((h.row_bytes for h in self.headers if not isinstance(h, str)), default=0)

    def rows_of(self, index: int, rows: Indices, context: Context) -> tuple[Column, bool]:
        file, header = self.file_list[index], self.headers[index]
        if isinstance(header, str):
            return Rows([Failure(SourceError(header))] * len(rows)), True
        whole = _whole_rows(file, header)
        if file.size > header.offset + header.shape[0] * header.row_bytes:
            context.warn(self.kind, f"{file}: {_SURPLUS}")
        try:
            present = self._read(index, header, whole, rows[rows < whole], context)
        except Exception as error:
            return Rows([source_failure(f"{file}, row {row + 1}", error) for row in rows]), True
        if len(present) == len(rows):
            return present, False
        missing = Damage(f"the file is cut off; its header promises {header.shape[0]:,} rows")
        failure = Failure(source_error(f"{file}, row {whole + 1}", missing))
        found = iter(present.rows())
        return Rows([next(found) if row < whole else failure for row in rows]), True

    def _read(
        self, index: int, header: NpyHeader, whole: int, rows: Indices, context: Context
    ) -> Column:
        file = self.file_list[index]
        row_type, shape = ARRAYS if len(header.shape) > 1 else SCALARS, header.shape[1:]
        if not (len(rows) and header.row_bytes):
            return Dense(np.empty((len(rows), *shape), header.dtype), row_type)
        if not file.system.is_local:
            data = read_spans(file, header.offset + rows * header.row_bytes, header.row_bytes)
            return Dense(np.frombuffer(data, header.dtype).reshape(len(rows), *shape), row_type)
        memory = recent.descriptors.get(
            context.op(self), index, partial(mapped, file.path, file.size)
        )
        check_size(file.size, memory.size())
        order: Any = "F" if header.fortran else "C"
        array = np.ndarray((whole, *shape), header.dtype, memory, header.offset, order=order)

        def copy_rows(out: Array) -> None:
            # This may run later, when the file has been cut.
            with reaching(file):
                check_size(file.size, memory.size())
            gather(array, rows, out)

        return Dense.filled((len(rows), *shape), header.dtype, row_type, copy_rows)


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
        return grouped(self._rows(data), data)

    def _rows(self, data: ByteStream) -> Iterator[tuple[Any, int, int]]:
        header = read_npy_header(data, mappable=False)
        size = header.row_bytes
        if size > self.max_record_bytes:
            raise self.too_large()
        width = max(1, size)
        for row in range(header.shape[0]):
            array = np.ndarray(
                header.shape[1:], header.dtype, bytearray(data.exactly(size, "a row"))
            )
            yield array[()], row * width, (row + 1) * width
        if data.read(1):  # Reaching the end is also what checks the compressor's checksum.
            yield Remark(_SURPLUS), header.shape[0] * width, (header.shape[0] + 1) * width

    def decoder(self, file: File) -> Decoder:
        return Decoder(lambda row: row)
