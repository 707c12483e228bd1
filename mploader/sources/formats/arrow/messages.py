"""The headers of an Arrow IPC file or stream, which say where the buffers of each record batch lie.

pyarrow reads the schema. It tells nothing of a batch without reading and decompressing all of it, so
the batches' headers are parsed here. Their fields are numbered as in Arrow's Message.fbs and File.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from mploader.graph.measuring.heartbeat import beat
from mploader.io.compression import compression_hint
from mploader.io.damage import Damage, Refusal
from mploader.io.files import File

_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_SCHEMA, _DICTIONARY_BATCH, _RECORD_BATCH = 1, 2, 3
_CODECS, _V5 = {0: "lz4", 1: "zstd"}, 4
_MOST_HEADER_BYTES = 1 << 28
_REWRITE = "read it with pyarrow, and write it again"


class _Table:
    """A table of FlatBuffers, at the offset that is stored at `pointer`."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data, self._start = data, pointer + struct.unpack_from("<I", data, pointer)[0]
        vtable = self._start - struct.unpack_from("<i", data, self._start)[0]
        count = struct.unpack_from("<H", data, vtable)[0] // 2 - 2
        self._offsets = struct.unpack_from(f"<{count}H", data, vtable + 4)

    def _place(self, field: int) -> int:
        """0 if the field is absent."""
        offset: int = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return (place := self._place(field)) and int(struct.unpack_from(code, self._data, place)[0])

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def table(self, field: int) -> _Table:
        if not self.has(field):
            raise Damage("it is damaged: a header lacks one of its parts")
        return _Table(self._data, self._place(field))

    def _items(self, field: int, width: int) -> range:
        if not self.has(field):
            return range(0)
        start = self._place(field) + self.number(field, "<I") + 4
        end = start + width * struct.unpack_from("<I", self._data, start - 4)[0]
        if end > len(self._data):
            raise Damage("it is damaged: a header is longer than it says")
        return range(start, end, width)

    def vector(self, field: int, width: int) -> bytes:
        items = self._items(field, width)
        return self._data[items.start : items.stop]

    def tables(self, field: int) -> list[_Table]:
        return [_Table(self._data, pointer) for pointer in self._items(field, 4)]


class Schema(NamedTuple):
    arrow: Any
    dictionary_ids: tuple[int, ...]
    """Those of its fields that have one, each before its children's."""


class Message(NamedTuple):
    """A record batch, or a batch of a dictionary's values. Its `bytes` are arrays of int64."""

    dictionary: int | None
    is_delta: bool
    rows: int
    body: int
    body_bytes: int
    codec: str
    nodes: bytes
    """The length and the count of nulls of each array."""
    buffers: bytes
    """The offset in the body, and the length, of each."""
    view_buffers: bytes
    """How many buffers of text each array of views has."""


def read_headers(file: File, stream: Any) -> tuple[Schema, Iterator[Message]]:
    """The messages come in the order in which they apply, and may end in `Damage` or `struct.error`."""
    head = stream.read(8)
    if head.startswith(_MAGIC):
        return _of_file(file)
    if head.startswith(b"FEA1"):
        raise Refusal(f"it is in version 1 of Feather, which is not Arrow's format; {_REWRITE}")
    if head.startswith(b"PAR1"):
        raise Refusal("it is a Parquet file; use from_parquet")
    if compression_hint(head):
        raise Refusal("it is compressed as a whole, so its rows cannot be reached; unpack it first")
    try:
        header = _header_at(stream, 0, file.size)
        message = _parsed(header)
    except (Damage, struct.error):
        if head.startswith(_CONTINUATION):
            raise
        raise Damage("it is not an Arrow or Feather file") from None
    if message is None or message.number(1, "<B") != _SCHEMA:
        raise Damage("it is not an Arrow or Feather file: it does not start with a schema")
    import pyarrow

    arrow = pyarrow.ipc.read_schema(pyarrow.py_buffer(header))
    return _schema(arrow, message.table(2)), _in_stream(stream, len(header), file.size)


def _schema(arrow: Any, table: _Table) -> Schema:
    if table.number(0, "<h"):
        raise Refusal(f"its numbers are big-endian; {_REWRITE}")

    def ids(fields: list[_Table]) -> Iterator[int]:
        for field in fields:
            if field.has(4):
                yield field.table(4).number(0, "<q")
            yield from ids(field.tables(5))

    # pandas' notes differ from file to file.
    return Schema(arrow.remove_metadata(), tuple(ids(table.tables(1))))


def _of_file(file: File) -> tuple[Schema, Iterator[Message]]:
    import pyarrow

    (tail,) = file.read_ranges([max(0, file.size - 10)], [file.size])
    start = file.size - 10 - int.from_bytes(tail[:4], "little")
    if not tail.endswith(_MAGIC) or start < max(8, file.size - _MOST_HEADER_BYTES):
        raise Damage("the file is cut off or damaged: it does not end in Arrow's footer")
    (data,) = file.read_ranges([start], [file.size])
    arrow = pyarrow.ipc.open_file(pyarrow.py_buffer(_MAGIC + b"\0\0" + data)).schema
    footer = _Table(data)
    blocks = list(struct.iter_unpack("<qi4xq", footer.vector(2, 24) + footer.vector(3, 24)))
    if not all(
        at > 0 and 0 < size <= min(start - at, _MOST_HEADER_BYTES) for at, size, _ in blocks
    ):
        raise Damage("it is damaged: its footer places a record batch outside the file")

    def messages() -> Iterator[Message]:
        starts, ends = [at for at, _, _ in blocks], [at + size for at, size, _ in blocks]
        for header, end, block in zip(file.read_ranges(starts, ends), ends, blocks, strict=True):
            if (message := _message(header, end, start)) is None or message.body_bytes != block[2]:
                raise Damage("it is damaged: a record batch is not what the footer says")
            yield message

    return _schema(arrow, footer.table(1)), messages()


def _in_stream(stream: Any, at: int, size: int) -> Iterator[Message]:
    """A writer that was killed leaves whole batches, so only the mark at its end shows a stream whole."""
    while message := _message(header := _header_at(stream, at, size), at + len(header), size):
        yield message
        at = message.body + message.body_bytes
    if at + len(header) < size:
        raise Damage("there is more in it after the end of its stream; give each stream a file")


def _prefix_bytes(header: bytes) -> int:
    """Arrow before 0.15 wrote a header's length with no mark before it."""
    return 8 if header.startswith(_CONTINUATION) else 4


def _header_at(stream: Any, at: int, size: int) -> bytes:
    beat()
    stream.seek(at)
    head: bytes = stream.read(8)
    prefix = _prefix_bytes(head)
    length = prefix + int.from_bytes(head[prefix - 4 : prefix], "little")
    if length > min(size - at, _MOST_HEADER_BYTES):
        raise Damage("the file is cut off, or its writer was not closed: its stream has no end")
    return head[:length] + bytes(stream.read(max(0, length - len(head))))


def _parsed(header: bytes) -> _Table | None:
    """None for the mark at the end of a stream."""
    prefix = _prefix_bytes(header)
    return _Table(header[prefix:]) if len(header) > prefix else None


def _message(header: bytes, body: int, end: int) -> Message | None:
    if (message := _parsed(header)) is None:
        return None
    kind, body_bytes, batch = message.number(1, "<B"), message.number(3, "<q"), message.table(2)
    if not 0 <= body_bytes <= end - body:
        raise Damage("the file is cut off inside a record batch")
    if message.number(0, "<h") < _V5 and b"ARROW:experimental_compression" in header:
        raise Refusal(f"it has the compression of Arrow 0.17; {_REWRITE}")
    dictionary, is_delta = None, False
    if kind == _DICTIONARY_BATCH:
        dictionary, is_delta = batch.number(0, "<q"), bool(batch.number(2, "<B"))
        batch = batch.table(1)
    codec = _CODECS.get(batch.table(3).number(0, "<b")) if batch.has(3) else ""
    if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH) or codec is None:
        raise Damage("it is damaged: a header is not that of a record batch")
    vectors = batch.vector(1, 16), batch.vector(2, 16), batch.vector(4, 8)
    return Message(dictionary, is_delta, batch.number(0, "<q"), body, body_bytes, codec, *vectors)
