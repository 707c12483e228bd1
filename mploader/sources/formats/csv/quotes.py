"""Which line ends are inside quotes. A quote opens only at the start of a field."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.data.columns.types import Array, Indices
from mploader.sources.formats.csv.header import Dialect
from mploader.sources.records.slab import Slab

_QUOTE = b'"'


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
