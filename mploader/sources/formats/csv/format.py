"""`from_csv`: cutting a file into rows, and making a dict of each."""

import codecs
import importlib.util
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Column
from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, Misreading, Refusal, is_read_error, is_transient
from mploader.io.files import File
from mploader.io.placeholders import refuse_placeholder
from mploader.io.recent import Recent
from mploader.order.constants import BLOCK_BYTES
from mploader.sources.formats.column_names import column_indices, normal
from mploader.sources.formats.csv.cells import converter
from mploader.sources.formats.csv.dialect import split_row
from mploader.sources.formats.csv.header import Header, find_header
from mploader.sources.formats.csv.misreadings import NO_HEADER
from mploader.sources.formats.csv.plain_types import Field, PlainParser, is_plain
from mploader.sources.formats.csv.rows import rows_of
from mploader.sources.formats.text import Lines
from mploader.sources.records.format import NO_STOP, Decoder, RawRecords, Slab
from mploader.sources.records.habits import BINARY, Tally, tally

_SAMPLE_LINES = 100
_SAMPLE_BYTES = 100_000
_PASSED_BYTES = 1 << 18
_MOST_ARROW_COLUMNS = 4096
"""Each call of pyarrow takes 9 kB and 20 us for each column, however few the rows."""
_QUOTED_CELL = re.compile(rb'(?<![^,;\t|\r\n"])"[^"]*"')

_headers = Recent(lambda: 256)


class _Start(NamedTuple):
    header: Header
    first: int
    """The offset at which the rows begin."""
    misreading: type[Damage]
    """As the format's, unless the file is plainly damaged, or has no rows to lose."""


@dataclass(frozen=True, kw_only=True)
class Csv(Lines):
    kind = "from_csv"
    finds_start = False  # A newline may be inside quotes.
    read_bytes = BLOCK_BYTES

    model: File
    """The first file, whose spelling of the names is used for all."""
    columns: Mapping[str, Callable[[str], Any]] | None = None
    column_names: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoted: bool = True
    decimal: str = "."
    skip_rows: int = 0
    check_header: bool = True
    check_quotes: bool = True
    arrow: Any = None
    """pyarrow's CSV reader, if it is to be used. Holding it has it imported before workers are forked."""

    @property
    def functions(self) -> dict[str, Any]:
        return {k: fn for k, fn in (self.columns or {}).items() if not isinstance(fn, type)}

    @property
    def settings(self) -> str:
        return f"skip_rows={self.skip_rows} and {'a' if self.column_names is None else 'no'} header"

    @property
    def layout(self) -> tuple[Any, ...]:
        names = self.column_names, self.columns and tuple(self.columns)
        return *super().layout, names, self.delimiter, self.quoted, self.skip_rows

    def _without_values(self, sample: bytes) -> bytes:
        """Spreadsheets that end rows with CR break the lines of a cell with LF."""
        return _QUOTED_CELL.sub(b'""', sample) if self.quoted else sample

    def _check_page(self, file: File, head: bytes) -> None:
        """In a file without a header, HTML may be the first value."""
        if self.column_names is None:
            refuse_placeholder(head)
        super()._check_page(file, head)

    def _header(self, file: File) -> _Start:
        return _headers.get(self, file.path, partial(self._read_header, file))

    def _read_header(self, file: File) -> _Start:
        self._check_start(file)
        lines, offsets = list[str](), [0]
        encoding = "utf-8" if self._is_wide else self.encoding
        with self.open(file, peek=True) as data:
            for raw in self.lines(file, data, 0, NO_STOP, 0):
                sound = list(takewhile(lambda line: type(line) is bytes, raw.records))
                if not (sound or lines):
                    raise raw.records[0]
                lines += [
                    line.removeprefix(codecs.BOM_UTF8).decode(encoding, "replace") for line in sound
                ]
                offsets += raw.ends[: len(sound)].tolist()
                is_enough = len(lines) >= self.skip_rows + _SAMPLE_LINES or raw.end >= _SAMPLE_BYTES
                if len(sound) < len(raw.records) or (is_enough and len(lines) > self.skip_rows + 1):
                    break
        sample = lines[: self.skip_rows + _SAMPLE_LINES]
        filled = [line for line in sample[self.skip_rows :] if line.strip()]
        is_table = len(filled) > 1 and not BINARY.search(filled[0].encode(errors="replace"))
        misreading = self.misreading if is_table else Damage
        with _raising(misreading):
            header = find_header(
                sample,
                self.skip_rows,
                self.delimiter,
                self.quoted,
                self.columns,
                self.column_names,
                self.check_header,
                # An old state counts on a file with two likely separators being skipped.
                prefer_tabs=self.misreading is Misreading,
            )
        if any("\ufffd" in name for name in header.names):
            raise misreading(
                f'the header is not valid {self.encoding}; pass its encoding, such as encoding="cp1252"'
            )
        return _Start(header, offsets[min(header.lines, len(offsets) - 1)], misreading)

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        header, first, misreading = self._header(file)
        stray_quotes = header.stray_quotes if self.check_quotes else None

        def never_closed(row: bytes) -> Damage:
            kind = misreading if stray_quotes and stray_quotes.complaint(row) else Damage
            return kind("a quote is never closed; if quotes mean nothing here, pass quoted=False")

        if self.arrow:  # Each call has a fixed cost, and gives no object for each row.
            data.allow(self.read_bytes)
        lines = self.lines(file, data, start, NO_STOP, stop)
        return rows_of(lines, header.dialect, first, stop, self, never_closed)

    def pass_over(self, file: File, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where there is no quote, each LF ends a row. Every worker does this for the others' blocks."""
        if file.remote is not None or not self.can_seek(file) or stop - start < _PASSED_BYTES:
            return
        with self.open(file) as data:
            data.seek(max(0, start - 1))
            if start and data.read(1) != b"\n":
                return
            while piece := data.read(min(_PASSED_BYTES, stop - 1 - data.offset)):
                if (self.quoted and b'"' in piece) or (b"\r" in piece and self.ends_at_cr(file)):
                    return
                if not (count := np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n"))):
                    return
                yield data.offset - len(piece) + piece.rindex(b"\n") + 1, int(count)

    def decoder(self, file: File) -> Decoder:
        header, first, misreading = self._header(file)
        text, names, width = self.text_decoder(file), header.names, len(header.names)
        with _raising(misreading):
            fields, dialect = self._fields(file, header), header.dialect
        habits = _Habits(self, file, header, first)
        converters = [
            (field.name, field.column, converter(field, self.decimal, misreading, habits.of_column))
            for field in fields
        ]
        repeated = names[0] if width > 1 and self.column_names is None else None
        stray_quotes = header.stray_quotes if self.check_quotes else None

        def decode(row: bytes) -> dict[str, Any]:
            if stray_quotes and b'"' in row and (reason := stray_quotes.complaint(row)):
                raise Refusal(reason)
            line = text(row)
            try:
                values = split_row(line, dialect)
            except Damage as error:
                if self.check_quotes and habits.has_bad_quoting():
                    raise misreading(*error.args) from None
                raise
            if len(values) < width or any(value.strip() for value in values[width:]):
                kind = misreading if self.check_header and habits.has_other_width() else Damage
                raise kind(_wrong_width(values, header, self.column_names is None))
            if values[0] == repeated and [value.strip() for value in values[:width]] == names:
                raise Damage("the header comes again, as if two files had been joined")
            return {name: convert(values[index]) for name, index, convert in converters}

        def decode_all(rows: Sequence[bytes]) -> Column | None:
            has_quotes = not isinstance(rows, Slab) or rows.may_hold(b'"')
            if parser is None or (
                stray_quotes and has_quotes and any(map(stray_quotes.complaint, rows))
            ):
                return None
            return parser(rows)

        parser, is_narrow = None, width <= _MOST_ARROW_COLUMNS
        if self.arrow and is_narrow and 0 < len(fields) == len({field.column for field in fields}):
            encoding = "utf-8" if self._is_wide else self.encoding
            parser = PlainParser(header, fields, self.decimal, encoding, repeated is not None)
        blanks = f" \t\r\n{dialect.delimiter}".encode()
        return Decoder(decode, lambda row: row.strip(blanks), blanks, first, decode_all=decode_all)

    def _fields(self, file: File, header: Header) -> list[Field]:
        columns = self._all_columns(header) if self.columns is None else self.columns
        advice = f"; {header.ambiguity}" if header.ambiguity else ""
        indices = column_indices(header.names, columns, advice)
        return [
            Field(name, index, kind)
            for (name, kind), index in zip(columns.items(), indices, strict=True)
        ]

    def _all_columns(self, header: Header) -> dict[str, Any]:
        if header.ambiguity:
            raise Refusal(header.ambiguity)
        try:
            model = self._header(self.model).header.names
        except Exception as error:
            if is_transient(error) or not is_read_error(error):
                raise
            model = header.names  # That file reports its own trouble.
        ours, theirs = (sorted(map(normal, names)) for names in (header.names, model))
        if self.check_header and len(ours) == len(theirs) and set(ours).isdisjoint(theirs):
            raise Refusal(
                f"its first row has none of the names in the header of {self.model}, as if one file "
                f"had been split. {NO_HEADER}"
            )
        is_alike = ours == theirs
        return dict.fromkeys(model if is_alike else header.names, str)


class _Habits(NamedTuple):
    """Whether what is wrong with one row is usual in its file."""

    format: Csv
    file: File
    header: Header
    first: int

    def has_bad_quoting(self) -> bool:
        def judge(row: bytes) -> bool | None:
            opens = row.startswith(b'"') or f'{self.header.dialect.delimiter}"'.encode() in row
            return self._cells(row) is None if opens else None

        return tally(self.format, self.file, "quoting", judge, self.first).is_habit

    def has_other_width(self) -> bool:
        def judge(row: bytes) -> bool | None:
            cells, width = self._cells(row) or [], len(self.header.names)
            if not any(cells):
                return None
            return (len(cells) < width or any(cells[width:])) and not BINARY.search(row)

        return tally(self.format, self.file, "width", judge, self.first).is_habit

    def of_column(self, column: int, foreign: re.Pattern[str], expected: re.Pattern[str]) -> Tally:
        def judge(row: bytes) -> bool | None:
            cell = "".join((self._cells(row) or [])[column : column + 1])
            return True if foreign.fullmatch(cell) else False if expected.fullmatch(cell) else None

        return tally(self.format, self.file, (column, foreign), judge, self.first)

    def _cells(self, row: bytes) -> list[str] | None:
        line = row.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode(errors="replace")
        try:
            return [cell.strip() for cell in split_row(line, self.header.dialect)]
        except Damage:
            return None


@contextmanager
def _raising(kind: type[Damage]) -> Iterator[None]:
    """Gives plain Damage that class."""
    try:
        yield
    except Damage as error:
        raise (kind(*error.args) if type(error) is Damage else error) from None


def arrow_reader(columns: Mapping[str, Any] | None) -> Any:
    if (
        not all(map(is_plain, (columns or {}).values()))
        or importlib.util.find_spec("pyarrow") is None
    ):
        return None
    return importlib.import_module("pyarrow.csv").read_csv


def _wrong_width(values: list[str], header: Header, has_header: bool) -> str:
    if not has_header:
        return f"it has {len(values)} fields, and column_names has {len(header.names)}"
    text = f"it has {len(values)} fields, and the header on line {header.lines} has {len(header.names)}"
    if len(values) < len(header.names):
        return text
    return (
        f"{text}. Values with {header.dialect.delimiter!r} in them, such as decimal commas, must be quoted; "
        f"if line {header.lines} is a title, pass skip_rows={header.lines} or columns="
    )
