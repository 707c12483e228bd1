"""`from_tfrecord`.

A record is its length (8 bytes), a checksum of that, the data, and a checksum of the data. The
checksums are masked CRC-32C, and all numbers are little-endian.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mploader.sources.io.byte_stream import ByteStream
from mploader.sources.io.damage import Damage
from mploader.sources.io.files import File
from mploader.sources.records.format import Decoder, Format, RawRecords, grouped

_HEAD = struct.Struct("<QI")
_TAIL_BYTES = 4


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@dataclass(frozen=True, kw_only=True)
class TfRecord(Format):
    kind = "from_tfrecord"

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        data.seek(start)
        return grouped(self._records(data, stop, skim), data)

    def _records(self, data: ByteStream, stop: int, skim: bool) -> Iterator[tuple[Any, int, int]]:
        from google_crc32c import value as crc

        while (start := data.offset) < stop and (head := data.read(_HEAD.size)):
            head += data.exactly(_HEAD.size - len(head), "a record's header")
            length, checksum = _HEAD.unpack(head)
            if _masked(crc(head[:8])) != checksum:
                raise Damage("the checksum of the record's length is wrong")
            end = data.offset + length + _TAIL_BYTES
            if length > self.max_record_bytes:
                yield self.too_large(), start, min(end, 1 << 62)
                data.skip(length + _TAIL_BYTES, "a record")
            elif skim:
                data.skip(length + _TAIL_BYTES, "a record")
                yield None, start, end
            else:
                record = data.exactly(length, "a record"), data.exactly(_TAIL_BYTES, "a record")
                yield record, start, end

    def record_of(self, file: File, data: bytes) -> Any:
        return data[_HEAD.size : -_TAIL_BYTES], data[-_TAIL_BYTES:]

    def decoder(self, file: File) -> Decoder:
        from google_crc32c import value as crc

        def verify(record: tuple[bytes, bytes]) -> bytes:
            if _masked(crc(record[0])) != int.from_bytes(record[1], "little"):
                raise Damage("the checksum of the record's data is wrong")
            return record[0]

        return Decoder(verify)
