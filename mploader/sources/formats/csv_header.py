"""Finding a CSV file's header and separator, or saying why that would be a guess."""

from __future__ import annotations

import csv
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mploader.sources.formats.column_names import normal
from mploader.sources.io.damage import Damage

_DELIMITERS = ",;\t|"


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


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int
    """How many lines come before the rows."""


def split_row(row: str, delimiter: str, quoted: bool) -> list[str]:
    if not quoted or '"' not in row:
        return row.split(delimiter)
    try:
        return list(next(_parser.reader([row], delimiter=delimiter, strict=True)))
    except _parser.Error as error:
        raise Damage(
            f"bad quoting ({error}); if quotes mean nothing here, pass quoted=False"
        ) from None


class _Reading(NamedTuple):
    """A sample as one delimiter would have it: the rows that are not empty, and their last lines."""

    delimiter: str
    rows: list[list[str]]
    ends: list[int]

    @classmethod
    def of(cls, lines: Sequence[str], start: int, delimiter: str, quoted: bool) -> _Reading:
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = _parser.reader(lines[start:], delimiter=delimiter, quoting=quoting)
        reading = cls(delimiter, [], [])
        with suppress(_parser.Error):
            for row in reader:
                if any(cell.strip(f" \t{_DELIMITERS * (len(row) == 1)}") for cell in row):
                    reading.rows.append([cell.strip() for cell in row])
                    reading.ends.append(start + reader.line_num)
        return reading

    def header(self, row: int) -> Header:
        names = self.rows[row].copy()
        while not names[-1]:
            names.pop()
        return Header(names, self.delimiter, self.ends[row])

    def agreement(self, row: int) -> float:
        """The share of the rows from `row` on that are as wide as that one."""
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
    readings = [_Reading.of(lines, start, each, quoted) for each in delimiter or _DELIMITERS]
    readings = [reading for reading in readings if reading.rows]
    if names is not None:
        fitting = [r for r in readings if len(r.rows[0]) == len(names)]
        return Header(
            list(names), _best(fitting, 0).delimiter if fitting else delimiter or ",", start
        )
    if not readings:
        raise Damage("the file has no header")
    if wanted and (header := _header_with(readings, wanted)):
        return header
    reading = _best(readings, 0)
    _refuse_title(reading, readings)
    return reading.header(0)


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


def _refuse_title(chosen: _Reading, readings: list[_Reading]) -> None:
    """Without names to look for, a title cannot be told for sure from the header of a broken file."""
    width = len(chosen.header(0).names)
    if width > 1 and chosen.agreement(0) > 0.5 and width == len(chosen.rows[0]):
        return
    for reading in readings:
        widths = [len(reading.header(row).names) for row in range(len(reading.rows))]
        usual, times = Counter(widths[1:] or [0]).most_common(1)[0]
        if (
            usual > width
            and 2 * times >= len(widths) - 1 - widths.index(usual)
            and 4 * times >= len(widths)
        ):
            above = reading.ends[widths.index(usual)] - 1
            raise Damage(
                f"the first row has {width} field(s), but most rows have {usual}, separated by "
                f"{reading.delimiter!r}. If a title stands above the header, pass skip_rows={above} "
                "or columns=; if the separator is another, pass delimiter="
            )
