"""Finding a CSV file's header and separator, or saying why that would be a guess."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mploader.graph.failure import preview
from mploader.io.damage import Damage, Refusal
from mploader.sources.formats.column_names import normal
from mploader.sources.formats.csv.dialect import Dialect, sampled_rows
from mploader.sources.formats.csv.misreadings import (
    NO_HEADER,
    StrayQuotes,
    looks_like_values,
    second_header,
)

_DELIMITERS = ",;\t|"
_PADDING_TAB = re.compile(r"[,;|] *\t|\t *[,;|]")
_MOST_COLUMNS = 1_000_000


class Header(NamedTuple):
    names: list[str]
    dialect: Dialect
    lines: int
    """How many lines come before the rows."""
    stray_quotes: StrayQuotes | None = None
    ambiguity: str | None = None
    """Why it may have been misread, and what settles that."""


class _Reading(NamedTuple):
    """A sample as one delimiter would have it: the rows that are not empty, and their last lines."""

    dialect: Dialect
    rows: list[list[str]]
    ends: list[int]
    has_spaces: bool = False
    """Whether a space follows any delimiter."""
    wins_ties: bool = False

    @classmethod
    def of(cls, lines: Sequence[str], start: int, dialect: Dialect) -> _Reading:
        delimiter, _, spaced = dialect
        reading, second_cells = cls(dialect, [], []), list[str]()
        has_spaces = spaced
        for row, count in sampled_rows(lines[start:], dialect):
            if any(cell.strip(f" \t{_DELIMITERS * (len(row) == 1)}") for cell in row):
                reading.rows.append([cell.strip() for cell in row])
                reading.ends.append(start + count)
                second_cells += filter(None, row[1:2])
                has_spaces = has_spaces or any(cell.startswith(" ") for cell in row[1:])
        # Values may start with a space for their own reasons, but then the header does not.
        spaces = [cell.startswith(" ") for cell in second_cells]
        is_spaced = len(spaces) > 1 and spaces[0] and 2 * sum(spaces[1:]) > len(spaces) - 1
        if is_spaced and not spaced and any(f"{delimiter} " in line for line in lines[start:]):
            return cls.of(lines, start, dialect._replace(spaced=True))
        return reading._replace(has_spaces=has_spaces)

    @property
    def delimiter(self) -> str:
        return self.dialect.delimiter

    def names(self, row: int) -> list[str]:
        names = self.rows[row].copy()
        while len(names) > 1 and not names[-1]:
            names.pop()
        return names

    def header(self, row: int) -> Header:
        names = self.names(row)
        stray_quotes = StrayQuotes.of(names, self.rows[row + 1 :], self.dialect, self.has_spaces)
        return Header(names, self.dialect, self.ends[row], stray_quotes)

    def agreement(self, row: int) -> float:
        """The fraction of the rows from `row` on that are as wide as that one."""
        widths = [len(cells) for cells in self.rows[row:]]
        return widths.count(widths[0]) / len(widths)


def find_header(
    lines: Sequence[str],
    start: int,
    delimiter: str | None,
    quoted: bool,
    wanted: Collection[str] | None,
    names: Sequence[str] | None,
    check: bool,
    prefer_tabs: bool,
) -> Header:
    """With `check`, it also says if the first row does not look like what it is taken for."""
    if start < len(lines) and (declared := re.fullmatch(r'"?sep=(.)"?[\r\n]*', lines[start], re.I)):
        start, delimiter = start + 1, delimiter or declared[1]  # Spreadsheets write this line.
    if (
        start < len(lines)
        and max(map(lines[start].count, delimiter or _DELIMITERS)) >= _MOST_COLUMNS
    ):
        raise Damage(
            f"it has over {_MOST_COLUMNS:,} columns, which is the limit; read its lines with from_text"
        )
    readings = [
        _Reading.of(lines, start, Dialect(each, quoted)) for each in delimiter or _DELIMITERS
    ]
    # Values often hold commas, and seldom tabs. But a tab may pad another separator.
    prefer_tabs = prefer_tabs and not _PADDING_TAB.search("".join(lines[start : start + 1]))
    readings = [
        r._replace(wins_ties=prefer_tabs and r.delimiter == "\t") for r in readings if r.rows
    ]
    if names is not None:
        fitting = [r for r in readings if len(r.rows[0]) == len(names)]
        if not fitting:
            dialect = Dialect(delimiter or ",", quoted)
            return Header(list(names), dialect, start, StrayQuotes.of(names, [], dialect, False))
        reading = _best(fitting, 0)
        if check and list(map(normal, reading.rows[0])) == list(map(normal, names)):
            raise Refusal(
                f"its first row has the very column_names, so it is a header; pass skip_rows="
                f"{reading.ends[0]}, or check_header=False to keep it as a row"
            )
        stray_quotes = StrayQuotes.of(names, reading.rows, reading.dialect, reading.has_spaces)
        return Header(list(names), reading.dialect, start, stray_quotes)
    if not readings:
        raise Damage("the file has no header")
    if wanted and (header := _header_with(readings, wanted, check)):
        return header
    reading = _best(readings, 0)
    _refuse_narrow_title(reading, readings)
    return reading.header(0)._replace(ambiguity=_doubt_of_first_row(reading) if check else None)


def _doubt_of_first_row(reading: _Reading) -> str | None:
    names, rows = reading.names(0), reading.rows[1:]
    shown = preview(reading.delimiter.join(names))
    if (other := second_header(names, rows)) is not None:
        row = next(n for n, cells in enumerate(rows) if cells[: len(other)] == other)
        return (
            f"both {shown} and {preview(reading.delimiter.join(other))} look like a header. If the "
            f"first is a title, pass skip_rows={reading.ends[row]} or columns=. If the second has "
            f"units or the like, pass skip_rows={reading.ends[row + 1]} and column_names=. If the "
            "second is a row of values, pass check_header=False"
        )
    if looks_like_values(names, rows):
        return f"its first row, {shown}, looks like values. {NO_HEADER}"
    return None


def _header_with(readings: list[_Reading], wanted: Collection[str], check: bool) -> Header | None:
    """The first row that has all the wanted names, whatever stands above it."""
    names = set(map(normal, wanted))
    found = [
        (reading.ends[row], reading, row)
        for reading in readings
        for row, cells in enumerate(reading.rows)
        if names <= set(map(normal, cells))
    ]
    # A title may be the very name of the one wanted column.
    wide = [item for item in found if len(item[1].rows[item[2]]) > 1]
    found = wide if wide and found and wide[0][1].agreement(wide[0][2]) > 0.5 else found
    if not found:
        return None
    line = min(item[0] for item in found)
    row = next(item[2] for item in found if item[0] == line)
    reading = _best([item[1] for item in found if item[::2] == (line, row)], row)
    if check:
        _refuse_units(reading, row)
    return reading.header(row)


def _refuse_units(reading: _Reading, header: int) -> None:
    rows = reading.rows[header + 1 :]
    other = second_header(reading.names(header), rows)
    if other is not None and other == rows[0][: len(other)]:
        raise Refusal(
            f"{preview(reading.delimiter.join(other))}, under the header, looks like a row of units. "
            f"If it is, pass skip_rows={reading.ends[header + 1]} and column_names=. If it is a row "
            "of values, pass check_header=False"
        )


def _best(readings: list[_Reading], row: int) -> _Reading:
    split = [reading for reading in readings if len(reading.rows[row]) > 1]
    if not split:
        return readings[0]
    best, *others = sorted(split, key=lambda r: (-r.agreement(row), not r.wins_ties))
    if others and not best.wins_ties and others[0].agreement(row) == best.agreement(row):
        raise Damage(
            f"the separator could be {best.delimiter!r} or {others[0].delimiter!r}; pass delimiter="
        )
    return best


def _refuse_narrow_title(chosen: _Reading, readings: list[_Reading]) -> None:
    """Without names to look for, a title cannot be told for sure from the header of a broken file."""
    width = len(chosen.names(0))
    if width > 1 and chosen.agreement(0) > 0.5 and width == len(chosen.rows[0]):
        return
    for reading in readings:
        widths = [len(reading.names(row)) for row in range(len(reading.rows))]
        usual, times = Counter(widths[1:] or [0]).most_common(1)[0]
        if (
            usual > width
            and 2 * times >= len(widths) - 1 - widths.index(usual)
            and 4 * times >= len(widths)
        ):
            above = reading.ends[widths.index(usual)] - 1
            # Under a title, all rows are equally wide. Lists in one column are not.
            is_name = width == 1 and len(chosen.rows[0][0].split()) == 1
            if is_name and reading.delimiter in ";|" and times < len(widths) - 1:
                raise Refusal(
                    f"its first row is one column, but many rows hold {reading.delimiter!r}. Pass "
                    f'delimiter="," if it has one column, or skip_rows={above} if that row is a title'
                )
            raise Damage(
                f"the first row has {width} field(s), but most rows have {usual}, separated by "
                f"{reading.delimiter!r}. If a title stands above the header, pass skip_rows={above} "
                "or columns=; if the separator is another, pass delimiter="
                + (
                    ' (for a single column, delimiter=",")'
                    if width == 1 and reading.delimiter != ","
                    else ""
                )
            )
