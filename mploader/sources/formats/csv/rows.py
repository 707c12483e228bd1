"""Joining a CSV file's lines into rows, where their ends are inside quotes.

A quote opens only at the start of a field.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.io.damage import Damage, TooLarge
from mploader.sources.formats.csv.dialect import Dialect
from mploader.sources.records.format import Format, RawRecords, Slab, joined

_QUOTE = b'"'


def rows_of(
    groups: Iterable[RawRecords],
    dialect: Dialect,
    first: int,
    stop: int,
    format: Format,
    never_closed: Callable[[bytes], Damage],
) -> Iterator[RawRecords]:
    """The rows that start before `stop`. Lines before the offset `first` stay as they are."""
    pending: list[RawRecords] = []
    for lines in groups:
        if not lines.records:
            yield lines
            continue
        above = int(np.searchsorted(lines.starts, first))
        inside = open_after(lines.records[above:], dialect, bool(pending))
        inside = np.concatenate([np.zeros(above, bool), inside])
        sound = _count_sound(lines, inside, pending, format.max_record_bytes)
        if len(lasts := np.flatnonzero(~inside[:sound])):
            rows, pending = _rows(lines, lasts, pending), []
            if count := int(np.searchsorted(rows.starts, stop)):
                yield rows.select(slice(count))
            if rows.end >= stop:
                return
        if sound < len(inside):
            raise TooLarge(f"a quote is never closed, or {format.too_large()}")
        if inside[-1]:
            pending.append(lines.select(slice(int(lasts[-1]) + 1 if len(lasts) else 0, None)))
    if pending:
        raise never_closed(b"".join(joined(part.records) for part in pending))


def _count_sound(lines: RawRecords, inside: Array, pending: list[RawRecords], limit: int) -> int:
    """How many lines come before one that makes a row of several lines too long."""
    if not (pending or inside.any()):
        return len(inside)
    goes_on = np.concatenate([[bool(pending)], inside[:-1]])
    opened = np.maximum.accumulate(
        np.where(goes_on, pending[0].starts[0] if pending else 0, lines.starts)
    )
    too_long = lines.ends - opened > limit
    if not isinstance(lines.records, Slab):
        too_long |= [type(line) is not bytes for line in lines.records]
    return int(np.append(too_long & goes_on, True).argmax())


def _rows(lines: RawRecords, lasts: Indices, pending: list[RawRecords]) -> RawRecords:
    """Those that end with the lines `lasts`. The first begins with the `pending` lines."""
    if len(lasts) == len(lines.starts) and not pending:
        return lines
    cuts, records = np.concatenate([[0], lasts + 1]), lines.records
    starts, ends, spans = lines.starts[cuts[:-1]], lines.ends[lasts], np.diff(cuts)
    head = b"".join(joined(part.records) for part in pending)
    if pending:
        starts[0] = pending[0].starts[0]
        spans[0] += sum(len(part.starts) for part in pending)
    if isinstance(records, Slab):
        slab = Slab(head + records.joined(), np.append(starts, ends[-1]) - starts[0])
        return RawRecords(slab, starts, ends, spans)
    rows = [
        records[a] if b - a == 1 else b"".join(records[a:b]) for a, b in pairwise(cuts.tolist())
    ]
    return RawRecords([head + rows[0], *rows[1:]] if head else rows, starts, ends, spans)


def regular_quotes(data: bytes, delimiter: str, starts_inside: bool = False) -> Indices | None:
    """Where the quotes in some whole lines are, if each opens a field, closes one, or is doubled."""
    codes = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes, is_edge = np.flatnonzero(codes == ord(_QUOTE)), np.zeros(256, bool)
    is_edge[list(f'"\r\n{delimiter}'.encode())] = True
    opening, closing = quotes[int(starts_inside) :: 2], quotes[1 - starts_inside :: 2]
    is_regular = is_edge[codes[opening - 1]].all() and is_edge[codes[closing + 1]].all()
    return quotes - 1 if is_regular else None


def open_after(lines: Sequence[Any], dialect: Dialect, starts_inside: bool) -> Array:
    """For each line, whether a quote is open at its end."""
    if isinstance(lines, Slab):
        if not (dialect.quoted and lines.may_hold(_QUOTE)):
            return np.full(len(lines), starts_inside)
        if (quotes := regular_quotes(lines.joined(), dialect.delimiter, starts_inside)) is not None:
            before = np.searchsorted(quotes, lines.bounds[1:] - lines.bounds[0])
            return np.asarray((before + starts_inside) % 2, bool)
    gap = b" *" if dialect.spaced else b""
    find_opening = re.compile(
        b"(?:^|%b)%b%b" % (re.escape(dialect.delimiter).encode(), gap, _QUOTE)
    ).search
    inside, states = starts_inside, []
    for line in lines:
        if dialect.quoted and type(line) is bytes and _QUOTE in line:
            inside = _ends_inside(line, inside, find_opening)
        states.append(inside)
    return np.array(states, bool)


def _ends_inside(line: bytes, inside: bool, find_opening: Any) -> bool:
    at = 0
    while True:
        if not inside:
            if (opening := find_opening(line, at)) is None:
                return False
            at = opening.end()
        if not (at := line.find(_QUOTE, at) + 1):
            return True
        inside = line.startswith(_QUOTE, at)
        at += inside
