"""Parsing many rows at once with pyarrow, wherever that gives what Python's own conversions would.

pyarrow is the stricter in most things, and whatever it refuses goes row by row. The few things that
only it accepts are looked for here.
"""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import numbers_of
from mploader.data.columns.from_arrow import from_arrow
from mploader.data.columns.types import PYTHON, SCALARS, Column, Dense, Record
from mploader.data.elements.structure import Layout
from mploader.sources.formats.csv.header import Header
from mploader.sources.formats.csv.rows import regular_quotes
from mploader.sources.records.format import joined

TRUTH = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)

# NumPy reads a narrow float as a double, and rounds that again.
_ARROW_TYPES: dict[Any, str] = {str: "large_string", int: "int64", bool: "bool", np.bool_: "bool"}
_ARROW_TYPES |= dict.fromkeys([float, np.float64, np.float32, np.float16], "double")
_ARROW_TYPES |= {
    np.dtype(name).type: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}


class Field(NamedTuple):
    name: str
    column: int
    kind: Callable[[str], Any]


def is_plain(kind: Any) -> bool:
    return isinstance(kind, type) and kind in _ARROW_TYPES


class PlainParser:
    """For one file. `has_header` says whether a row that repeats the names is an error."""

    def __init__(
        self, header: Header, fields: Sequence[Field], decimal: str, encoding: str, has_header: bool
    ) -> None:
        from pyarrow import csv, type_for_alias

        self._dialect, self._fields, self._encoding = header.dialect, fields, encoding
        self._names = [str(column) for column in range(len(header.names))]
        self._parsing = csv.ParseOptions(
            delimiter=header.dialect.delimiter,
            quote_char='"' if header.dialect.quoted else False,
            newlines_in_values=header.dialect.quoted,
        )
        types = {str(field.column): _ARROW_TYPES[field.kind] for field in fields}
        self._integers = [name for name, alias in types.items() if "int" in alias]
        spellings = {
            truth: [s for w, t in TRUTH.items() if t is truth for s in (w, w.title(), w.upper())]
            for truth in (True, False)
        }
        self._converting, self._integers_as_text = (
            csv.ConvertOptions(
                column_types={name: type_for_alias(alias) for name, alias in wanted.items()},
                include_columns=list(wanted),
                null_values=[],
                true_values=spellings[True],
                false_values=spellings[False],
                decimal_point=decimal,
            )
            for wanted in (types, dict.fromkeys(self._integers, "binary"))
        )
        self._has_text = "large_string" in types.values()
        # A header that comes again fails by itself if one of its names is no value of its column.
        stops_header = not all(
            _could_be_value(header.names[f.column]) for f in fields if f.kind is not str
        )
        self._first_name = header.names[0].encode() if has_header and not stops_header else None

    def __call__(self, rows: Sequence[bytes]) -> Column | None:
        if (data := self._as_utf8(joined(rows))) is None or not self._is_usual(data):
            return None
        try:
            table = self._read(data, self._converting)
            if table.num_rows != len(rows) or self._has_hexadecimals(data):
                return None
        except ValueError:
            return None
        columns = [
            _column(array.chunk(0), field.kind)
            for array, field in zip(table.columns, self._fields, strict=True)
        ]
        return Record(Layout(dict, tuple(field.name for field in self._fields)), columns, len(rows))

    def _as_utf8(self, data: bytes) -> bytes | None:
        """Columns that are not wanted must be sound text too."""
        if self._encoding == "utf-8" and data.isascii():
            return data
        try:
            return None if codecs.BOM_UTF8 in data else data.decode(self._encoding).encode()
        except UnicodeError:
            return None

    def _is_usual(self, data: bytes) -> bool:
        delimiter, quoted, spaced = self._dialect
        has_quotes = quoted and b'"' in data
        if spaced and (has_quotes or self._has_text):
            return False
        if has_quotes and regular_quotes(data, delimiter) is None:
            return False
        # pyarrow ends a row at any CR. Only at a row's start would that not change the count of rows.
        if b"\r" in data and (data.startswith(b"\r") or b"\n\r" in data):
            return False
        if b"(" in data and b"nan(" in data.lower():  # C's way to write a payload.
            return False
        name = self._first_name
        return name is None or not re.search(
            rb'[\r\n]"?%b"?%b' % (re.escape(name), re.escape(delimiter).encode()), b"\n" + data
        )

    def _read(self, data: bytes, converting: Any) -> Any:
        from pyarrow import BufferReader, csv

        reading = csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        return csv.read_csv(BufferReader(data), reading, self._parsing, converting).combine_chunks()

    def _has_hexadecimals(self, data: bytes) -> bool:
        if not any(mark in data and b"0" + mark in data for mark in (b"x", b"X") if self._integers):
            return False
        texts = (
            column.chunk(0).buffers()[2]
            for column in self._read(data, self._integers_as_text).columns
        )
        return any(b"x" in text.to_pybytes().lower() for text in texts)


def _could_be_value(name: str) -> bool:
    return name.lower() in TRUTH or bool(re.match(r"[-+]?([\d.,]|inf|nan)", name, re.IGNORECASE))


def _column(array: Any, kind: Any) -> Column:
    if kind is str:
        return from_arrow(array)
    return Dense(numbers_of(array).astype(kind), PYTHON if kind in (int, float, bool) else SCALARS)
