"""A file that is one JSON array, whose items are the records. Many small datasets on the Hub are so."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mploader.io.byte_stream import ByteStream
from mploader.io.damage import Damage, Refusal
from mploader.io.files import File
from mploader.sources.records.format import NO_STOP, Decoder, Format, RawRecords, grouped

_BOM = codecs.BOM_UTF8.decode("latin-1")
_OPENING = re.compile(rf"(?:{_BOM})?[ \t\r\n]*\[[ \t\r\n]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*(?=[^ \t\r\n])|(\]))")
_PIECE_BYTES = 1 << 18
_item_at = json.JSONDecoder().raw_decode


def is_json_array(head: bytes) -> bool:
    return _OPENING.match(head.decode("latin-1")) is not None


@dataclass(frozen=True, kw_only=True)
class JsonArray(Format):
    """A record runs up to the next item. Items are found in Latin-1, where a character is a byte."""

    kind = "from_json_array"
    unit = "item"

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        if not (start and start == data.size):
            data.seek(start)
            yield from grouped(self._items(data, start, stop), data)

    def _items(self, data: ByteStream, base: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
        text, at = data.read(_PIECE_BYTES).decode("latin-1"), 0
        if not base:
            if (opening := _OPENING.match(text)) is None:
                raise Refusal(
                    "it is not a JSON array, as the first file of its split is; read it with from_jsonl"
                )
            if text.startswith("]", at := opening.end()):
                return
        while base + at < stop:
            try:
                separator = _SEPARATOR.match(text, _item_at(text, at)[1])
            except ValueError:  # The item may only be cut off.
                separator = None
            if separator is None:
                if len(text) - at > self.max_record_bytes:
                    raise self.too_large()
                if not (more := data.read(max(_PIECE_BYTES, len(text) - at))):
                    raise Damage("it is not valid JSON, or the file is cut off")
                text, base, at = text[at:] + more.decode("latin-1"), base + at, 0
                continue
            record, end = text[at : separator.start()].encode("latin-1"), separator.end()
            if separator[1]:
                if text[end:].strip() or data.read(_PIECE_BYTES).strip():
                    raise Refusal("more follows its array; read its lines with from_jsonl")
                yield record, base + at, NO_STOP if data.size is None else data.size
                return
            yield record, base + at, base + end
            at = end

    def decoder(self, file: File) -> Decoder:
        return Decoder(_row)


def _row(record: bytes) -> Any:
    try:
        value = _item_at(record.decode())[0]
    except UnicodeDecodeError:
        raise Damage("it is not valid UTF-8") from None
    return value if type(value) is dict else {"text": value}
