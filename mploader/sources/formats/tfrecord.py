"""`from_tfrecord`.

A record is its length (8 bytes), a checksum of that, the data, and a checksum of the data. The
checksums are masked CRC-32C, and all numbers are little-endian.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from mploader.data.columns.types import Indices, Rows
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage
from mploader.io.files import File
from mploader.sources.records.format import Decoder, Format, RawRecords, grouped

_HEAD = struct.Struct("<QI")
_HEAD_FIELDS = np.dtype([("length", "<u8"), ("checksum", "<u4")])
_TAIL_BYTES = 4
_SMALL_BYTES, _SMALL_IN_A_ROW = 1 << 12, 4
_SCANNED_BYTES, _DECOMPRESSED_BYTES = 1 << 19, 1 << 16
_WRONG_DATA = "the checksum of the record's data is wrong"


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _length(head: bytes) -> int | None:
    length, checksum = _HEAD.unpack(head)
    return length if _masked(google_crc32c.value(head[:8])) == checksum else None


def _verified(record: bytes, tail: bytes) -> bytes | Damage:
    is_sound = _masked(google_crc32c.value(record)) == int.from_bytes(tail, "little")
    return record if is_sound else Damage(_WRONG_DATA)


def _all_verified(buffer: bytes, bounds: Indices, is_even: bool) -> list[Any]:
    """The data of the records between `bounds`, or else their damage."""
    starts, stops = bounds[:-1] + _HEAD.size, bounds[1:] - _TAIL_BYTES
    records: list[Any]
    if is_even and (length := stops[0] - starts[0]):
        records = np.ndarray(len(starts), f"V{length}", buffer, _HEAD.size, (bounds[1],)).tolist()
    else:
        records = [buffer[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    stored = np.ndarray(len(buffer) - 3, "<u4", buffer, strides=(1,))[stops]
    found = _masked(np.fromiter(map(google_crc32c.value, records), np.int64, len(records)))
    for row in np.flatnonzero(found != stored).tolist():
        records[row] = Damage(_WRONG_DATA)
    return records


@dataclass(frozen=True, kw_only=True)
class TfRecord(Format):
    kind = "from_tfrecord"

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        data.seek(start)
        sizes: dict[bytes, int] = {}
        while (start := data.offset) < stop:
            if (raw := self._small_records(data, stop, skim, sizes)) is not None:
                yield raw
            else:
                yield from grouped(self._records(data, stop, skim), data)
            if data.offset == start:
                return

    def _small_records(
        self, data: ByteStream, stop: int, skim: bool, sizes: dict[bytes, int]
    ) -> RawRecords | None:
        """As many as lie whole in one read. `sizes` has the headers that are known to be sound."""
        if not self._learn(data.peek(_HEAD.size), sizes):
            return None
        start = data.offset
        buffer = data.peek(
            min(data.bytes_at_once, _SCANNED_BYTES) if data.size else _DECOMPRESSED_BYTES
        )
        bounds, is_even = self._bounds(buffer, stop - start, sizes)
        if len(bounds) == 1:
            return None
        data.skip(int(bounds[-1]), "a record")
        records = [None] * (len(bounds) - 1) if skim else _all_verified(buffer, bounds, is_even)
        return RawRecords(records, start + bounds[:-1], start + bounds[1:])

    def _bounds(self, buffer: bytes, stop: int, sizes: dict[bytes, int]) -> tuple[Indices, bool]:
        """Of the small records that start before `stop`, and whether those all have one size.

        The first header is sound. Records that repeat it are found at once, and the rest one by one.
        """
        size, end = sizes[buffer[: _HEAD.size]], len(buffer)
        count = min(end // size, -(-stop // size))
        heads = np.ndarray(count, _HEAD_FIELDS, buffer, strides=(size,))
        lengths, checksums = heads["length"], heads["checksum"]
        others = np.flatnonzero((lengths != lengths[:1]) | (checksums != checksums[:1]))
        at, rest = size * (int(others[0]) if len(others) else count), []
        even = np.arange(0, at + 1, size)
        while at < stop:
            head = buffer[at : at + _HEAD.size]
            if not (size := sizes.get(head) or self._learn(head, sizes)) or (at := at + size) > end:
                break
            rest.append(at)
        return (np.append(even, rest), False) if rest else (even, True)

    def _learn(self, head: bytes, sizes: dict[bytes, int]) -> int:
        """The whole size of a small record with a sound header, or else 0."""
        length = _length(head) if len(head) == _HEAD.size else None
        if length is None or length > min(_SMALL_BYTES, self.max_record_bytes):
            return 0
        sizes[head] = _HEAD.size + length + _TAIL_BYTES
        return sizes[head]

    def _records(
        self, data: ByteStream, stop: int, skim: bool
    ) -> Iterator[tuple[Any, int, int] | None]:
        """One by one, up to and including a few small ones in a row."""
        small = 0
        while (
            small < _SMALL_IN_A_ROW
            and (start := data.offset) < stop
            and (head := data.read(_HEAD.size))
        ):
            head += data.exactly(_HEAD.size - len(head), "a record's header")
            if (length := _length(head)) is None:
                raise Damage("the checksum of the record's length is wrong")
            small = small + 1 if length <= _SMALL_BYTES else 0
            end = data.offset + length + _TAIL_BYTES
            if length > self.max_record_bytes:
                yield self.too_large(), start, min(end, 1 << 62)
                yield from data.skipping(length + _TAIL_BYTES, "a record")
            elif skim:
                data.skip(length + _TAIL_BYTES, "a record")
                yield None, start, end
            else:
                record = data.exactly(length, "a record")
                yield _verified(record, data.exactly(_TAIL_BYTES, "a record")), start, end

    def record_of(self, file: File, data: bytes) -> Any:
        return _verified(data[_HEAD.size : -_TAIL_BYTES], data[-_TAIL_BYTES:])

    def decoder(self, file: File) -> Decoder:
        return Decoder(bytes, decode_all=lambda records: Rows(list(records)))
