"""Our formats of records, with the rows that `datasets` makes of the same files."""

import codecs
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mploader.data.columns.types import Column, Rows
from mploader.io.damage import Damage, Refusal
from mploader.io.files import File
from mploader.sources.formats.csv.format import Csv
from mploader.sources.formats.jsonl import JsonLines
from mploader.sources.formats.tar.format import Tar
from mploader.sources.formats.text import Lines
from mploader.sources.hub.features import Columns
from mploader.sources.hub.json_array import JsonArray
from mploader.sources.records.format import Decoder

_HEAD_BYTES = 1 << 20
_MORE_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["text", "transcript"], bytes.decode),
    **dict.fromkeys(["cls2", "index", "inx", "id"], int),
    "jsn": json.loads,
}
"""Those of `datasets` that `from_tar` lacks, but for those that would take another library."""


def _then(decoder: Decoder, shaped: Callable[[Any], Any]) -> Decoder:
    decode, together = decoder.decode, decoder.decode_all

    def decode_all(records: Sequence[Any]) -> Column | None:
        if together is None or (column := together(records)) is None:
            return None
        try:
            return Rows(list(map(shaped, column.rows())))
        except Damage:  # One by one, it is put down to its own record.
            return None

    return decoder._replace(decode=lambda record: shaped(decode(record)), decode_all=decode_all)


@dataclass(frozen=True, kw_only=True)
class HubLines(Lines):
    key: str

    def decoder(self, file: File) -> Decoder:
        key = self.key
        return _then(super().decoder(file), lambda line: {key: line})


@dataclass(frozen=True, kw_only=True)
class HubJsonLines(JsonLines):
    wanted: Columns

    def decoder(self, file: File) -> Decoder:
        return _then(super().decoder(file), self.wanted.shaper())


@dataclass(frozen=True, kw_only=True)
class HubJsonArray(JsonArray):
    wanted: Columns

    def decoder(self, file: File) -> Decoder:
        return _then(super().decoder(file), self.wanted.shaper())


def line_of(file: File, number: int) -> bytes:
    """One of its first, from 0."""
    with file.open(peek=True) as data:
        lines = data.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()
    return b"".join(lines[number : number + 1])


@dataclass(frozen=True, kw_only=True)
class HubCsv(Csv):
    wanted: Columns
    header_line: bytes | None
    """If columns go by their places and not by the header, what each file's must be."""

    def decoder(self, file: File) -> Decoder:
        if self.header_line is not None and line_of(file, self.skip_rows - 1) != self.header_line:
            raise Refusal(f"its header is not that of {self.model}; read each with from_csv")
        # To pandas, a line of nothing but delimiters is a row of nulls.
        blanks = b" \t\r\n".replace(str(self.delimiter).encode(), b"")
        decoder = super().decoder(file)._replace(is_element=lambda row: row.strip(blanks))
        return _then(decoder, self.wanted.shaper())


@dataclass(frozen=True, kw_only=True)
class HubTar(Tar):
    wanted: Columns
    media: tuple[str, ...]

    def decoder(self, file: File) -> Decoder:
        url, media, shaped = str(file), frozenset(self.media), self.wanted.shaper()

        def row(sample: dict[str, Any]) -> dict[str, Any]:
            for field, value in sample.items():
                if (extension := field.rpartition(".")[2]) in media:
                    sample[field] = {"bytes": value, "path": f"{sample['__key__']}.{field}"}
                elif (decode := _MORE_DECODERS.get(extension)) is not None:
                    try:
                        sample[field] = decode(value)
                    except ValueError as error:
                        name = f"{sample['__key__']}.{field}"
                        raise Damage(f"{name} cannot be decoded: {error}") from None
            return shaped(sample | {"__url__": url})

        return _then(super().decoder(file), row)
