"""Signs that sound CSV is not what its writer meant: no header, a title, or quotes that mean nothing.

They go by the kinds of cells, since a column of numbers, dates or file names seldom has one as its name.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from math import isclose
from typing import NamedTuple

from mploader.graph.failure import preview
from mploader.io.damage import Damage
from mploader.sources.formats.csv.dialect import Dialect, split_row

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
_LEAST_ROWS = 5
"""Fewer say too little of what a column's values are like."""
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
        table = [[row[column] for column in alike] for row in body]
        cells = [names[column] for column in alike]
        is_named = len(alike) < len(names) and 0 not in typed
        return not (_are_numbered(cells, table) or _are_a_scale(cells, table, is_named))
    return len(names) > 1 and _has_a_label(names, body)


def _has_a_label(names: Sequence[str], rows: Table) -> bool:
    """With nothing but words, the sign of a row of values is a label that comes again."""
    columns = [(name, Counter(cells)) for name, *cells in zip(names, *rows, strict=False) if name]
    # Any word may come once in a list of words, or beside a column of labels that has a name.
    is_chance = any(not seen[name] and 3 * len(seen) <= 2 * len(rows) for name, seen in columns)
    return any(
        20 * seen[name] > len(rows)
        and (seen[name] > 1 or not (is_chance or len(seen) == len(rows) >= 2 * _LEAST_ROWS))
        for name, seen in columns
    )


def _are_numbered(names: list[str], rows: Table) -> bool:
    """Columns may well be called 0, 1, 2 or 2019, 2020, unless a row looks just like that."""
    if names == list(map(str, range(len(names)))):
        return len(names) > 2 or not all(cell.isdecimal() for row in rows for cell in row)
    return _are_years(names) and not any(map(_are_years, rows))


def _are_years(cells: Sequence[str]) -> bool:
    return all(map(_YEAR.fullmatch, cells)) and all(a < b for a, b in pairwise(cells))


def _are_a_scale(names: list[str], rows: Table, has_row_names: bool) -> bool:
    """Whether rising numbers, such as quantiles or wavelengths, differ in two ways from the rows."""
    rows = [row for row in rows if all(_kind(cell) == "number" for cell in row)]
    if len(names) < 3 or len(rows) < _LEAST_ROWS or any(_kind(n) != "number" for n in names):
        return False
    scale, *table = ([float(cell.replace(",", ".")) for cell in row] for row in [names, *rows])
    if not all(a < b for a, b in pairwise(scale)):
        return False
    only_it_is_even = _has_even_steps(scale) and not any(map(_has_even_steps, table))
    is_apart = all(map(_lies_apart, scale, zip(*table, strict=True)))
    # Without row names, round numbers may be the state from which a series starts.
    longest = max(map(len, names))
    is_rounder = has_row_names and all(max(map(len, row)) > longest + 1 for row in rows)
    return only_it_is_even + is_apart + is_rounder >= 2


def _has_even_steps(numbers: Sequence[float]) -> bool:
    return all(isclose(b - a, numbers[1] - numbers[0]) for a, b in pairwise(numbers))


def _lies_apart(number: float, column: Sequence[float]) -> bool:
    values = sorted(column)
    widest_gap = max(b - a for a, b in pairwise(values))
    return max(values[0] - number, number - values[-1]) > 3 * widest_gap


class StrayQuotes(NamedTuple):
    """A quote that means nothing takes in all lines up to the next one, and that is sound CSV too."""

    dialect: Dialect
    width: int
    typed: dict[int, str]
    punctuation: tuple[bytes, ...]
    """What follows a comma or a semicolon in prose, and follows no delimiter of this file."""

    @classmethod
    def of(
        cls, names: Sequence[str], rows: Table, dialect: Dialect, has_spaces: bool
    ) -> "StrayQuotes | None":
        """None if a row of several lines cannot be told from several rows, or need not be."""
        if not dialect.quoted or len(names) < 2:
            return None
        body = _body(names, rows)
        punctuation = (b" ",) * (not has_spaces) + (b"\n",) * all(row[-1] for row in rows)
        check = cls(dialect, len(names), _typed_columns(body), punctuation)
        # Any prose may pass for rows of prose. But then a file's other cells show that it quotes.
        needs_quotes = any(
            (dialect.delimiter in cell or "\n" in cell)
            and not check._count_of_rows(f'"{dialect.delimiter.join(row)}"'.encode())
            for row in body
            for cell in row
        )
        return None if needs_quotes and not check.typed else check

    def complaint(self, row: bytes) -> str | None:
        if not (count := self._count_of_rows(row)) or self._is_quoted_prose(row):
            return None
        return (
            f"a quote joins {count:,} lines into one row, though they look like rows of their own, "
            f"from {preview(row.splitlines()[0].decode(errors='replace'))} on. Look at those lines. "
            "If they are one row, as in any file from csv.writer, pandas or a spreadsheet, pass "
            "check_quotes=False. Only if each is a row, and the file's writer never quotes, pass "
            "quoted=False, which cuts every value of several lines into rows"
        )

    def _count_of_rows(self, row: bytes) -> int:
        """How many lines it has, if at least half of them would be rows by themselves. Else 0."""
        if len(lines := row.splitlines()) < 2 or b'"' not in row:
            return 0
        lines = list(filter(None, lines))
        whole = list(filter(self._has_width, lines))
        count = sum(map(self._has_kinds, whole)) if len(whole) > 1 else 0
        return len(lines) if count > 1 and 2 * count >= len(lines) else 0

    def _is_quoted_prose(self, row: bytes) -> bool:
        """Prose has commas, so a well-formed row is in doubt only if nearly all lines are like rows."""
        if self.dialect.delimiter not in ",;":
            return False
        try:
            cells = split_row(row.rstrip(b"\r\n").decode(errors="replace"), self.dialect)
        except Damage:
            return False
        marks = [self.dialect.delimiter.encode() + after for after in self.punctuation]
        lines = [line + b"\n" for line in row.splitlines() if line]
        count = sum(self._has_width(line) and not any(m in line for m in marks) for line in lines)
        return len(cells) == self.width and 10 * count < 9 * len(lines)

    def _has_width(self, line: bytes) -> bool:
        return line.count(self.dialect.delimiter.encode()) == self.width - 1

    def _has_kinds(self, line: bytes) -> bool:
        cells = line.decode(errors="replace").split(self.dialect.delimiter)
        fits = [_kind(cells[column].strip('"')) == kind for column, kind in self.typed.items()]
        return not fits or any(fits)
