"""`from_npy`, and the header of an .npy file, which is not taken on trust."""

import io
import math
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.deferred import gather
from mploader.data.columns.types import ARRAYS, SCALARS, Array, Column, Dense, Indices, Rows
from mploader.data.elements.spec import Spec, common
from mploader.errors import SourceError
from mploader.graph import Context, Failure
from mploader.graph.node import Node, SpecOf
from mploader.io import recent
from mploader.io.byte_stream import ByteStream
from mploader.io.compression import compression_hint
from mploader.io.damage import Damage, Refusal, lasting, reaching, source_failure
from mploader.io.files import File
from mploader.io.placeholders import explained
from mploader.io.remote.access import side_by_side
from mploader.sources.file_source import RowFiles, read_spans
from mploader.sources.records.format import Decoder, Format, RawRecords, grouped
from mploader.sources.records.stream import from_records

_MOST_CHARACTERS = 10_000
"""As in `numpy.load`, since parsing a long one is not safe."""
_MOST_ROWS = 1 << 56
SURPLUS = (
    "there is more in it than its header promises. If numpy.save was called on it several times, "
    "give each array a file of its own"
)
_SURPLUS_ADVICE = f"{SURPLUS}, or pass first_array=True to read only the first"

# NumPy parses a header with `ast`, which fails in CPython 3.11 if two threads are in it at once.
_parsing = threading.Lock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes


def parse_npy_header(data: ByteStream) -> NpyHeader:
    head = data.read(8)
    if len(head) < 8 or not head.startswith(np.lib.format.MAGIC_PREFIX) or head[6] not in (1, 2, 3):
        raise Damage(compression_hint(head) or "it is not an .npy file of version 1, 2 or 3")
    version = head[6]
    length = int.from_bytes(data.exactly(2 if version == 1 else 4, "its header"), "little")
    if length > _MOST_CHARACTERS * (4 if version == 3 else 1):
        raise Damage(
            f"its header claims {length:,} bytes, and may have {_MOST_CHARACTERS:,} characters"
        )
    text = data.exactly(length, "its header")
    if version == 3:
        # It differs from version 2 in being UTF-8, and NumPy has no public reader for it.
        text = text.decode().encode("ascii", "backslashreplace")
    framed = io.BytesIO(len(text).to_bytes(4, "little") + text)
    with _parsing:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(
            framed, max_header_size=len(text)
        )
    if not all(0 <= length <= _MOST_ROWS for length in shape):
        raise Damage(f"its header is damaged: it gives the shape {shape}")
    return NpyHeader(shape, fortran, dtype, data.offset)


def read_npy_header(data: ByteStream, mappable: bool) -> NpyHeader:
    """That of a file of rows."""
    header = parse_npy_header(data)
    if not header.shape or header.dtype.hasobject:
        raise Damage("it holds a scalar or pickled objects, and not rows")
    if header.fortran and not mappable:
        raise Damage("it is in Fortran order, whose rows can be read only from a plain local file")
    return header


def from_npy(
    files: tuple[File, ...], max_record_bytes: int, first_array: bool, name: str | None
) -> Node:
    if any(file.compression for file in files):
        return from_records(
            files, StreamedNpy(max_record_bytes=max_record_bytes, first_array=first_array), name
        )
    return Npy(
        file_list=files,
        headers=tuple(side_by_side(_header_or_error, files)),
        first_array=first_array,
        name=name,
    )


def _header_or_error(file: File) -> NpyHeader | str:
    try:
        with file.open() as data:
            header = read_npy_header(data, file.system.is_local)
        if header.fortran and _whole_rows(file, header) < header.shape[0]:
            raise Damage("the file is cut off")
    except Exception as error:
        return str(lasting(file, explained(file, error)))
    return header


def _whole_rows(file: File, header: NpyHeader | str) -> int:
    if isinstance(header, str):
        return 0
    if not header.row_bytes:
        return header.shape[0]
    return min(header.shape[0], (file.size - header.offset) // header.row_bytes)


class Npy(RowFiles):
    """A file that is unreadable, cut off or too long has one failure after the rows that it gives."""

    kind = "from_npy"

    headers: tuple[NpyHeader | str, ...]
    first_array: bool

    def row_counts(self) -> list[int]:
        return [
            _whole_rows(file, header) + self._is_faulty(file, header)
            for file, header in zip(self.file_list, self.headers, strict=True)
        ]

    def _is_faulty(self, file: File, header: NpyHeader | str) -> bool:
        if isinstance(header, str):
            return True
        return file.size < header.end if self.first_array else file.size != header.end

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
        try:
            present = self._read(index, header, whole, rows[rows < whole], context)
        except Exception as error:
            return Rows([source_failure(f"{file}, row {row + 1}", error) for row in rows]), True
        if len(present) == len(rows):
            return present, False
        cut = f"the file is cut off; its header promises {header.shape[0]:,} rows"
        damage = Damage(cut) if file.size < header.end else Refusal(_SURPLUS_ADVICE)
        failure = source_failure(f"{file}, row {whole + 1}", damage)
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
        memory = recent.descriptors.get(context.op(self), index, file.mapped)
        file.check_if_there()
        order: Any = "F" if header.fortran else "C"
        array = np.ndarray((whole, *shape), header.dtype, memory, header.offset, order=order)

        def copy_rows(out: Array) -> None:
            # This may run later, when the file has been cut.
            with reaching(file):
                file.check_if_there()
            gather(array, rows, out)

        return Dense.filled((len(rows), *shape), header.dtype, row_type, copy_rows)


@dataclass(frozen=True, kw_only=True)
class StreamedNpy(Format):
    """Compressed files, which cannot be mapped."""

    kind = "from_npy"
    unit = "row"

    first_array: bool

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
        # Reaching the end is also what checks the compressor's checksum.
        if data.read(1) and not self.first_array:
            raise Refusal(_SURPLUS_ADVICE)

    def decoder(self, file: File) -> Decoder:
        return Decoder(lambda row: row)
