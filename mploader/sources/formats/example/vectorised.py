"""Reading many Examples at once, with one NumPy call for each step through all of them.

It takes records as every known writer makes them: each field once and in order, and numbers packed.
Anything else is for `wire.py`.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mploader.data.columns.arrow import as_objects
from mploader.data.columns.types import Array, Indices, offsets_of
from mploader.sources.formats.example.wire import (
    BYTES,
    DELIMITED,
    FLOATS,
    INTEGERS,
    NO_KIND,
    integers,
)

FIRST, SECOND = 1 << 3 | DELIMITED, 2 << 3 | DELIMITED
_SLACK = 16
_LONGEST_NAME = 256
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class FeatureValues(NamedTuple):
    """One feature of a batch: the records that have it, its length in each, and all its values."""

    kind: int
    rows: Indices
    counts: Indices
    values: Array


class Unusual(Exception):
    pass


def _require(condition: Array) -> None:
    if not condition.all():
        raise Unusual


def read_together(
    records: Sequence[bytes], wanted: Collection[str] | None
) -> dict[str, FeatureValues]:
    bounds = offsets_of(np.fromiter(map(len, records), np.int64, len(records)))
    return _Batch(b"".join([*records, bytes(_SLACK)])).features(bounds, wanted)


class _Batch:
    def __init__(self, data: bytes) -> None:
        self._data, self._codes = data, np.frombuffer(data, np.uint8)

    def _at_every_byte(self, dtype: str) -> Array:
        return np.ndarray(len(self._data) - 8, dtype, self._data, strides=(1,))

    def _body(self, at: Indices) -> tuple[Indices, Indices]:
        """Where the content of the fields whose tags are `at` starts and ends."""
        start, length = at + 2, self._codes.take(at + 1).astype(np.int64)
        longer, shift = np.flatnonzero(length > 0x7F), 7
        while len(longer):
            if shift > 28:
                raise Unusual
            digits = self._codes.take(start[longer]).astype(np.int64)
            length[longer] += (digits - 1) << shift
            start[longer] += 1
            longer, shift = longer[digits > 0x7F], shift + 7
        return start, start + length

    def _only(self, tag: int | Array, at: Indices, end: Indices) -> Indices:
        """The start of the content of the one field that each range holds. Ranges may be empty."""
        is_empty = at == end
        if is_empty.any():
            start, filled = at.copy(), ~is_empty
            start[filled] = self._only(
                tag if isinstance(tag, int) else tag[filled], at[filled], end[filled]
            )
            return start
        start, stop = self._body(at)
        _require((self._codes.take(at) == tag) & (stop == end))
        return start

    def _repeated(self, at: Indices, end: Indices) -> tuple[Indices, Indices, Indices]:
        """The fields that fill each range: the range that each is in, its start, and its end."""
        owners, parts = np.arange(len(at)), [(at[:0], at[:0], at[:0])]
        while True:
            if not (left := at < end).all():
                owners, at, end = owners[left], at[left], end[left]
            if not len(at):
                break
            start, stop = self._body(at)
            _require((self._codes.take(at) == FIRST) & (stop <= end))
            parts.append((owners, start, at := stop))
        owners, starts, stops = map(np.concatenate, zip(*parts, strict=True))
        return owners, starts, stops

    def features(self, bounds: Indices, wanted: Collection[str] | None) -> dict[str, FeatureValues]:
        rows, at, ends = self._repeated(self._only(FIRST, bounds[:-1], bounds[1:]), bounds[1:])
        if not len(rows):
            return {}
        name_starts, name_ends = self._body(at)
        _require((self._codes.take(at) == FIRST) & (name_ends <= ends))
        at = self._only(SECOND, name_ends, ends)
        kinds = (self._codes.take(at) >> 3) * (at < ends)
        _require(kinds <= INTEGERS)
        at = self._only(kinds << 3 | DELIMITED, at, ends)
        names, numbers = self._names(name_starts, name_ends - name_starts)
        table = np.full((len(names), len(bounds) - 1), -1)
        table[numbers, rows] = np.arange(len(rows))
        if np.count_nonzero(table >= 0) < len(rows):  # A name comes twice in one record.
            raise Unusual
        result = {}
        for name, entries in zip(names, table, strict=True):
            if wanted is None or name in wanted:
                entries = entries[entries >= 0]
                entries = entries[kinds[entries] != NO_KIND]
                kind = int(kinds[entries[0]]) if len(entries) else NO_KIND
                _require(kinds[entries] == kind)
                result[name] = FeatureValues(
                    kind, rows[entries], *self._values(kind, at[entries], ends[entries])
                )
        return result

    def _names(self, starts: Indices, lengths: Indices) -> tuple[list[str], Indices]:
        """The distinct ones, and the number of each among those."""
        _require(lengths <= _LONGEST_NAME)
        view = self._at_every_byte("<u8")
        words = list[Array]([lengths])
        hashes = lengths.astype(np.uint64)
        for skip in range(0, int(lengths.max()), 8):
            mask = _LOW_BYTES.take(lengths - skip, mode="clip")
            words.append(view[starts + np.minimum(skip, lengths)] & mask)
            hashes = hashes * _SPREAD + words[-1]
        ordered = np.sort(hashes)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        numbers, examples = np.searchsorted(distinct, hashes), np.empty(len(distinct), np.int64)
        examples[numbers] = np.arange(len(numbers))
        for word in words:
            _require(word == word[examples].take(numbers))
        spans = zip(starts[examples].tolist(), lengths[examples].tolist(), strict=True)
        return [self._data[start : start + length].decode() for start, length in spans], numbers

    def _values(self, kind: int, at: Indices, end: Indices) -> tuple[Indices, Array]:
        if kind in (NO_KIND, BYTES):
            owners, starts, stops = self._repeated(at, end)
            order = np.argsort(starts)
            spans = zip(starts[order].tolist(), stops[order].tolist(), strict=True)
            return np.bincount(owners, minlength=len(at)), as_objects(
                [self._data[a:b] for a, b in spans]
            )
        at = self._only(FIRST, at, end)
        sizes = end - at
        if kind == FLOATS:
            _require(sizes & 3 == 0)
            return sizes >> 2, self._at_every_byte("<f4")[_runs(at, sizes >> 2, 4)]
        _require((self._codes.take(end - 1) < 0x80) | (sizes == 0))
        digits = self._codes.take(_runs(at, sizes, 1))
        ends = np.flatnonzero(digits < 0x80)
        return np.diff(np.searchsorted(ends, offsets_of(sizes))), integers(digits)


def _runs(starts: Indices, counts: Indices, step: int) -> Indices:
    """From each start, so many offsets."""
    if (counts == 1).all():
        return starts
    offsets = offsets_of(counts) * step
    return np.repeat(starts - offsets[:-1], counts) + np.arange(0, offsets[-1], step)
