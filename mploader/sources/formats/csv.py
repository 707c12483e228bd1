"""`from_csv`: cutting a file into rows, and making a dict of each."""

import codecs
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from mploader.graph.failure import preview
from mploader.sources.formats.column_names import column_index, normal
from mploader.sources.formats.csv_header import Header, find_header, split_row
from mploader.sources.formats.text import Lines
from mploader.sources.io.byte_stream import ByteStream
from mploader.sources.io.damage import Damage, lacks_resources
from mploader.sources.io.files import File
from mploader.sources.records.format import NO_STOP, Decoder, RawRecords

_SAMPLE_LINES = 100
_TRUTH = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)
_MOST_HEADERS_KEPT = 64


@dataclass(frozen=True, kw_only=True)
class Csv(Lines):
    kind = "from_csv"
    finds_start = False  # A newline may be inside quotes.

    model: File
    """The first file, whose spelling of the names is used for all."""
    columns: Mapping[str, Callable[[str], Any]] | None = None
    column_names: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoted: bool = True
    decimal: str = "."
    skip_rows: int = 0

    @property
    def settings(self) -> str:
        return f"skip_rows={self.skip_rows} and {'a' if self.column_names is None else 'no'} header"

    @cached_property
    def _headers(self) -> dict[str, tuple[Header, int]]:
        return {}

    def _header(self, file: File) -> tuple[Header, int]:
        """The header, and the offset at which the rows begin."""
        known = self._headers.get(file.path)
        if known is None:
            known = self._read_header(file)
            if len(self._headers) >= _MOST_HEADERS_KEPT:
                self._headers.clear()
            self._headers[file.path] = known
        return known

    def _read_header(self, file: File) -> tuple[Header, int]:
        self._check_start(file)
        lines, offsets = list[str](), [0]
        encoding = "utf-8" if self._is_wide else self.encoding
        with self.open(file) as data:
            for raw in Lines.read(self, file, data, 0, NO_STOP, False):
                sound = list(takewhile(lambda line: type(line) is bytes, raw.records))
                if not (sound or lines):
                    raise raw.records[0]
                lines += [
                    line.removeprefix(codecs.BOM_UTF8).decode(encoding, "replace") for line in sound
                ]
                offsets += raw.ends[: len(sound)]
                if len(sound) < len(raw.records) or len(lines) > self.skip_rows + 1:
                    break
        sample = lines[: self.skip_rows + _SAMPLE_LINES]
        header = find_header(
            sample, self.skip_rows, self.delimiter, self.quoted, self.columns, self.column_names
        )
        if any("\ufffd" in name for name in header.names):
            raise Damage(
                f'the header is not valid {self.encoding}; pass its encoding, such as encoding="cp1252"'
            )
        return header, offsets[min(header.lines, len(offsets) - 1)]

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        header, first = self._header(file)
        is_closed = _closed_row(header.delimiter)
        pending: list[bytes] = []
        opened = 0
        for lines in Lines.read(self, file, data, start, NO_STOP, skim):
            rows = RawRecords([], [], [], [])
            assert rows.spans is not None
            for line, begin, end in zip(*lines[:3], strict=True):
                if not pending and begin >= stop:
                    break
                if pending:
                    pending.append(line)
                    if type(line) is not bytes or end - opened > self.max_record_bytes:
                        if rows.starts:
                            yield rows
                        raise Damage(f"a quote is never closed, or {self.too_large()}")
                    if not is_closed(b'"' + line):
                        continue
                    line, begin = b"".join(pending), opened
                elif (
                    self.quoted
                    and type(line) is bytes
                    and b'"' in line
                    and begin >= first
                    and not is_closed(line)
                ):
                    pending, opened = [line], begin
                    continue
                rows.records.append(line)
                rows.starts.append(begin)
                rows.ends.append(end)
                rows.spans.append(len(pending) or 1)
                pending = []
            if rows.starts:
                yield rows
            if not pending and lines.ends[-1] >= stop:
                return
        if pending:
            raise Damage("a quote is never closed; if quotes mean nothing here, pass quoted=False")

    def decoder(self, file: File) -> Decoder:
        header, first = self._header(file)
        text, names, width = self.text_decoder(), header.names, len(header.names)
        fields = self._fields(file, header)
        repeated = names[0] if width > 1 and self.column_names is None else None

        def decode(row: bytes) -> dict[str, Any]:
            values = split_row(text(row), header.delimiter, self.quoted)
            if len(values) < width or any(value.strip() for value in values[width:]):
                raise Damage(_wrong_width(values, header))
            if values[0] == repeated and [value.strip() for value in values[:width]] == names:
                raise Damage("the header comes again, as if two files had been joined")
            return {name: convert(values[index]) for name, index, convert in fields}

        padding = f" \t\r\n{header.delimiter}".encode()
        return Decoder(decode, lambda row: row.strip(padding), first)

    def _fields(self, file: File, header: Header) -> list[tuple[str, int, Callable[[str], Any]]]:
        if self.columns is not None:
            return [
                (name, column_index(header.names, name), _converter(name, kind, self.decimal))
                for name, kind in self.columns.items()
            ]
        try:
            model = self._header(self.model)[0].names
        except Exception as error:
            if lacks_resources(error):
                raise
            model = header.names  # That file reports its own trouble.
        if sorted(map(normal, model)) != sorted(map(normal, header.names)):
            model = header.names
        return [(name, column_index(header.names, name), str) for name in model]


def _closed_row(delimiter: str) -> Callable[[bytes], object]:
    """A test for a line that leaves no quote open. A quote opens only at the start of a field."""
    sep = re.escape(delimiter).encode()
    field = b'(?:"[^"]*(?:""[^"]*)*"(?!")[^%s]*|[^%s"][^%s]*)?' % (sep, sep, sep)
    return re.compile(field + b"(?:" + sep + field + b")*").fullmatch


def _wrong_width(values: list[str], header: Header) -> str:
    text = f"it has {len(values)} fields, and the header on line {header.lines} has {len(header.names)}"
    if len(values) < len(header.names):
        return text
    return (
        f"{text}. Values with {header.delimiter!r} in them, such as decimal commas, must be quoted; "
        f"if line {header.lines} is a title, pass skip_rows={header.lines} or columns="
    )


def _converter(name: str, kind: Any, decimal: str) -> Callable[[str], Any]:
    is_float = isinstance(kind, type) and issubclass(kind, (float, np.floating, Decimal))

    def convert(text: str) -> Any:
        try:
            if kind in (bool, np.bool_):  # bool("false") is True.
                return kind(_TRUTH[text.strip().lower()])
            if is_float and decimal == ",":
                # A point there separates thousands, or else the file is not what the user thinks.
                return kind(text.replace(".", "?").replace(",", "."))
            return kind(text)
        except Exception as error:
            advice = ""
            if is_float and re.fullmatch(r"\s*[-+]?\d*,\d+\s*", text):
                advice = '; for decimal commas, pass decimal=","'
            elif not text.strip():
                advice = "; to allow empty values, give the column a function of your own"
            what = getattr(kind, "__name__", "its function")
            reason = "" if isinstance(kind, type) else f" ({error})"
            raise Damage(
                f"column {name!r} has {preview(text)}, which {what} cannot read{reason}{advice}"
            ) from error

    return str if kind is str else convert
