"""Reading Examples that differ only in their values, as those of fixed-size features do.

The first record is parsed. The others are compared with it, and their values are then columns of one table.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from mploader.data.columns.arrow import as_objects
from mploader.data.columns.types import Array
from mploader.sources.formats.example.vectorised import FIRST, SECOND, FeatureValues, Unusual
from mploader.sources.formats.example.wire import (
    BYTES,
    DELIMITED,
    FLOATS,
    INTEGERS,
    integers,
    varint,
)

_Span = tuple[int, int]
_KINDS = {kind << 3 | DELIMITED: kind for kind in (BYTES, FLOATS, INTEGERS)}
_BAD_INTEGER = re.compile(rb"[\x80-\xff](?:\Z|[\x80-\xff]{9})")
_LAYOUT_BITS = {BYTES: 0, FLOATS: 0, INTEGERS: 0x80}
"""Those bits of a value's bytes that tell where it ends."""


def read_alike(
    records: Sequence[bytes], wanted: Collection[str] | None
) -> dict[str, FeatureValues]:
    """Raises `Unusual` unless all are laid out as the first, and that as every known writer does it."""
    count, size = len(records), len(records[0])
    if len(records[-1]) != size or len(set(map(len, records))) > 1:
        raise Unusual
    layout = _layout(records[0])
    table = np.frombuffer(b"".join(records), np.uint8).reshape(count, size)
    if count > 1:
        varying = np.bitwise_or.reduce(table) ^ np.bitwise_and.reduce(table)
        for kind, spans in layout.values():
            for start, stop in spans:
                varying[start:stop] &= _LAYOUT_BITS[kind]
        if varying.any():
            raise Unusual
    rows, result = np.arange(count), {}
    for name, (kind, spans) in layout.items():
        if wanted is None or name in wanted:
            values = _values(records, table, kind, spans)
            result[name] = FeatureValues(kind, rows, np.full(count, len(values) // count), values)
    return result


def _values(records: Sequence[bytes], table: Array, kind: int, spans: list[_Span]) -> Array:
    if kind == BYTES:
        return as_objects([record[start:stop] for record in records for start, stop in spans])
    part = table[:, slice(*spans[0]) if spans else slice(0)]
    if kind == FLOATS:
        return part.view("<f4").astype(np.float32, order="C").ravel()
    return integers(part.ravel())


def _layout(record: bytes) -> dict[str, tuple[int, list[_Span]]]:
    """The kind of each feature, and where its values lie: a span for each text, or one for all numbers."""
    layout = {}
    for at, end in _repeated(record, _only(record, FIRST, 0, len(record)), len(record)):
        start, stop = _body(record, FIRST, at, end)
        name, at = record[start:stop].decode(), _only(record, SECOND, stop, end)
        if name in layout or (kind := _KINDS.get(record[at])) is None:
            raise Unusual
        spans = list(_repeated(record, _only(record, record[at], at, end), end))
        if kind != BYTES and spans:
            start = spans[0][0]
            is_cut = (
                (end - start) % 4 if kind == FLOATS else _BAD_INTEGER.search(record, start, end)
            )
            if is_cut or len(spans) > 1:
                raise Unusual
        layout[name] = kind, spans
    return layout


def _body(record: bytes, tag: int, at: int, end: int) -> _Span:
    length, start = (short, at + 2) if (short := record[at + 1]) < 0x80 else varint(record, at + 1)
    if record[at] != tag or start + length > end:
        raise Unusual
    return start, start + length


def _only(record: bytes, tag: int, at: int, end: int) -> int:
    start, stop = _body(record, tag, at, end)
    if stop != end:
        raise Unusual
    return start


def _repeated(record: bytes, at: int, end: int) -> Iterator[_Span]:
    while at < end:
        start, at = _body(record, FIRST, at, end)
        yield start, at
