"""Signs that sound CSV is not what its writer meant: no header, a title, or quotes that mean nothing.

They go by the kinds of cells, since a column of numbers, dates or file names seldom has one as its name.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mploader.graph.failure import preview
from mploader.sources.formats.csv.dialect import Dialect

Table = Sequence[Sequence[str]]

_KIND = re.compile(
    r"(?P<missing>|[-?.]|#?n/?a|nan|null|none|\\n)"
    r"|(?P<number>[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?)"
    r"|(?P<time>\d{1,4}[-/.:]\d\d?[-/.:]\d[-+\d/.: tz]*)"
    r"|(?P<truth>true|false)"
    r"|(?P<url>\w+://\S+)"
    r"|\S+(?P<extension>\.[a-z]\w{1,3})",
    re.I,
)
_YEAR = re.compile(r"(1[89]|20)\d\d")
_TEXT, _MISSING = "text", "missing"
_MOST_TITLE_ROWS, _ROWS_FOR_KINDS = 5, 40
_MOST_CELLS = 20_000
"""Of a sample, so that a wide table is judged as quickly as a narrow one."""

NO_HEADER = "If the file has no header, pass column_names=. If it has one, pass check_header=False"


def _kind(cell: str) -> str:
    if (found := _KIND.fullmatch(cell.strip())) is None:
        return _TEXT
    return (found["extension"] or found.lastgroup or _TEXT).lower()


def _typed_columns(rows: Table) -> dict[int, str]:
    """The kind of each column that is not of plain text, if nine in ten of its values have that kind."""
    kinds = {}
    for column, cells in enumerate(zip(*rows[:_ROWS_FOR_KINDS], strict=False)):
        counts = Counter(kind for kind in map(_kind, cells) if kind != _MISSING)
        for kind, count in counts.most_common(1):
            if kind != _TEXT and 10 * count >= 9 * counts.total():
                kinds[column] = kind
    return kinds


def _body(names: Sequence[str], rows: Table) -> Table:
    """The rows that can be compared with the names, cut to a size that is quick to judge."""
    width = min(len(names), _MOST_CELLS // 10)
    whole = [row for row in rows if len(row) >= len(names) and row[: len(names)] != names]
    return [row[:width] for row in whole[: _MOST_CELLS // width]]


def second_header(first: Sequence[str], rows: Table) -> Sequence[str] | None:
    """The one of the first few `rows` that has only words, over columns of other kinds.

    It may be the header under a title, or a row of units under the header.
    """
    body = _body(first, rows)
    for number in reversed(range(min(_MOST_TITLE_ROWS, len(body) - 1))):
        names, above = body[number], [first, *body[:number]]
        if not all(_kind(name) == _TEXT for name in names if name):
            continue
        below = body[number + 1 :]
        typed = [column for column in _typed_columns(below) if names[column]]
        # A word such as "unknown" among numbers comes again, or has numbers above it.
        if (
            typed
            and all(_kind(row[column]) != _TEXT for row in below for column in typed)
            and all(row[column] != names[column] for row in above for column in typed)
            and not any(
                _kind(row[column]) == _kind(below[0][column])
                for row in above[1:]
                for column in typed
            )
        ):
            return names
    return None


def looks_like_values(names: Sequence[str], rows: Table) -> bool:
    """Whether a first row is like the `rows` under it."""
    body = _body(names, rows)
    typed = _typed_columns(body or [names])
    own = {column: _kind(names[column]) for column in typed}
    # pandas leaves the column of its index without a name.
    if any(own[c] not in (typed[c], _MISSING) or not (c or names[c]) for c in typed):
        return False
    if alike := [column for column in typed if own[column] == typed[column]]:
        values = [row[column] for row in body for column in alike]
        return not _are_numbered([names[column] for column in alike], values)
    # With nothing but words, the sign is a label that comes again.
    return len(names) > 1 and any(
        name and sum(cell == name for cell in cells) * 20 > len(cells)
        for name, *cells in zip(names, *body, strict=False)
    )


def _are_numbered(names: list[str], values: list[str]) -> bool:
    """Columns may well be called 0, 1, 2 or 2019, 2020, unless their values look just like that."""
    if names == list(map(str, range(len(names)))):
        return len(names) > 2 or not all(map(str.isdecimal, values))
    is_rising = all(a < b for a, b in pairwise(names))
    return is_rising and all(map(_YEAR.fullmatch, names)) and not any(map(_YEAR.fullmatch, values))


class StrayQuotes(NamedTuple):
    """A quote that means nothing takes in all lines up to the next one, and that is sound CSV too."""

    delimiter: str
    width: int
    typed: dict[int, str]

    @classmethod
    def of(cls, names: Sequence[str], rows: Table, dialect: Dialect) -> "StrayQuotes | None":
        """None if a row of several lines cannot be told from several rows, or need not be."""
        if not dialect.quoted or len(names) < 2:
            return None
        body = _body(names, rows)
        check = cls(dialect.delimiter, len(names), _typed_columns(body))
        # Any prose may pass for rows of prose. But then a file's other cells show that it quotes.
        needs_quotes = any(
            (dialect.delimiter in cell or "\n" in cell)
            and not check.complaint(f'"{dialect.delimiter.join(row)}"'.encode())
            for row in body
            for cell in row
        )
        return None if needs_quotes and not check.typed else check

    def complaint(self, row: bytes) -> str | None:
        """If at least half of the row's lines would be rows by themselves."""
        if len(lines := row.splitlines()) < 2 or b'"' not in row:
            return None
        delimiter, lines = self.delimiter.encode(), list(filter(None, lines))
        whole = [line for line in lines if line.count(delimiter) == self.width - 1]
        count = sum(map(self._has_kinds, whole)) if len(whole) > 1 else 0
        if count < 2 or 2 * count < len(lines):
            return None
        return (
            f"a quote joins {len(lines):,} lines into one row, though they look like rows of their "
            f"own, from {preview(lines[0].decode(errors='replace'))} on. If quotes mean nothing "
            "here, pass quoted=False. If it is one row, pass check_quotes=False"
        )

    def _has_kinds(self, line: bytes) -> bool:
        cells = line.decode(errors="replace").split(self.delimiter)
        fits = [_kind(cells[column].strip('"')) == kind for column, kind in self.typed.items()]
        return not fits or any(fits)
