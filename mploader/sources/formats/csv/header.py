"""Finding a CSV file's header and separator, or saying why that would be a guess."""

from __future__ import annotations

import csv
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from mploader.io.damage import Damage
from mploader.sources.formats.column_names import normal

_DELIMITERS = ",;\t|"
NO_HEADER = "its first row looks like values. If the file has no header, pass column_names="


def _private_parser() -> Any:
    """A second instance of the module behind `csv`, whose limit on fields is ours to lift.

    `csv.field_size_limit` would change it for the whole process. Our limit is max_record_bytes.
    """
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_parser = _private_parser()


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool = False
    """Whether the spaces after a delimiter belong to it."""


class Header(NamedTuple):
    names: list[str]
    dialect: Dialect
    lines: int
    """How many lines come before the rows."""
    ambiguity: str | None = None
    """Why it may have been misread."""


def split_row(row: str, dialect: Dialect) -> list[str]:
    delimiter, quoted, spaced = dialect
    if not quoted or '"' not in row:
        return (
            [value.lstrip(" ") for value in row.split(delimiter)]
            if spaced
            else row.split(delimiter)
        )
    try:
        return list(
            next(_parser.reader([row], delimiter=delimiter, skipinitialspace=spaced, strict=True))
        )
    except _parser.Error as error:
        raise Damage(
            f"bad quoting ({error}); if quotes mean nothing here, pass quoted=False"
        ) from None


class _Reading(NamedTuple):
    """A sample as one delimiter would have it: the rows that are not empty, and their last lines."""

    dialect: Dialect
    rows: list[list[str]]
    ends: list[int]

    @classmethod
    def of(cls, lines: Sequence[str], start: int, dialect: Dialect) -> _Reading:
        delimiter, quoted, spaced = dialect
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = _parser.reader(
            lines[start:], delimiter=delimiter, quoting=quoting, skipinitialspace=spaced
        )
        reading, second_cells = cls(dialect, [], []), list[str]()
        with suppress(_parser.Error):
            for row in reader:
                if any(cell.strip(f" \t{_DELIMITERS * (len(row) == 1)}") for cell in row):
                    reading.rows.append([cell.strip() for cell in row])
                    reading.ends.append(start + reader.line_num)
                    second_cells += filter(None, row[1:2])
        # Values may start with a space for their own reasons, but then the header does not.
        spaces = [cell.startswith(" ") for cell in second_cells]
        is_spaced = len(spaces) > 1 and spaces[0] and 2 * sum(spaces[1:]) > len(spaces) - 1
        if is_spaced and not spaced and any(f"{delimiter} " in line for line in lines[start:]):
            return cls.of(lines, start, dialect._replace(spaced=True))
        return reading

    @property
    def delimiter(self) -> str:
        return self.dialect.delimiter

    def header(self, row: int) -> Header:
        names = self.rows[row].copy()
        while not names[-1]:
            names.pop()
        return Header(names, self.dialect, self.ends[row])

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
) -> Header:
    if start < len(lines) and (declared := re.fullmatch(r'"?sep=(.)"?[\r\n]*', lines[start], re.I)):
        start, delimiter = start + 1, delimiter or declared[1]  # Spreadsheets write this line.
    readings = [
        _Reading.of(lines, start, Dialect(each, quoted)) for each in delimiter or _DELIMITERS
    ]
    readings = [reading for reading in readings if reading.rows]
    if names is not None:
        fitting = [r for r in readings if len(r.rows[0]) == len(names)]
        return Header(
            list(names),
            _best(fitting, 0).dialect if fitting else Dialect(delimiter or ",", quoted),
            start,
        )
    if not readings:
        raise Damage("the file has no header")
    if wanted and (header := _header_with(readings, wanted)):
        return header
    reading = _best(readings, 0)
    header = reading.header(0)
    ambiguity = _ambiguity_of_title(reading, readings)
    return header._replace(
        ambiguity=ambiguity or (NO_HEADER if looks_like_values(header.names) else None)
    )


def looks_like_values(names: Sequence[str]) -> bool:
    """Columns may well be called 0, 1, 2 or 2019, 2020, but hardly 5.1, 3.5 or 5, 0, 0."""
    numbers = [name for name in names if re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", name)]
    values = list(map(float, numbers))
    is_a_series = len(values) > 1 and all(a < b for a, b in pairwise(values))
    return 2 * len(numbers) > len(names) and not is_a_series and names != ["0"]


def _header_with(readings: list[_Reading], wanted: Collection[str]) -> Header | None:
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
    return _best([item[1] for item in found if item[::2] == (line, row)], row).header(row)


def _best(readings: list[_Reading], row: int) -> _Reading:
    split = [reading for reading in readings if len(reading.rows[row]) > 1]
    if not split:
        return readings[0]
    best, *others = sorted(split, key=lambda reading: -reading.agreement(row))
    if others and others[0].agreement(row) == best.agreement(row):
        raise Damage(
            f"the separator could be {best.delimiter!r} or {others[0].delimiter!r}; pass delimiter="
        )
    return best


def _ambiguity_of_title(chosen: _Reading, readings: list[_Reading]) -> str | None:
    """Without names to look for, a title cannot be told for sure from the header of a broken file."""
    width = len(chosen.header(0).names)
    if width > 1 and chosen.agreement(0) > 0.5 and width == len(chosen.rows[0]):
        return None
    for reading in readings:
        widths = [len(reading.header(row).names) for row in range(len(reading.rows))]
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
                return (
                    f"it is read as one column, though many rows hold {reading.delimiter!r}. Pass "
                    f'delimiter="," to confirm that, or skip_rows={above} if its first line is a title.'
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
    return None
