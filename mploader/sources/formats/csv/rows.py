"""Joining a CSV file's lines into rows."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.io.damage import Damage, TooLarge
from mploader.sources.formats.csv.header import Dialect
from mploader.sources.formats.csv.quotes import open_after
from mploader.sources.records.format import Format, RawRecords
from mploader.sources.records.slab import Slab, joined


def rows_of(
    groups: Iterable[RawRecords], dialect: Dialect, first: int, stop: int, format: Format
) -> Iterator[RawRecords]:
    """The rows that start before `stop`. Lines before the offset `first` stay as they are."""
    pending: list[RawRecords] = []
    for lines in groups:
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
        raise Damage("a quote is never closed; if quotes mean nothing here, pass quoted=False")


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
