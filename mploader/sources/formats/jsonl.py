"""`from_jsonl`.

Values and errors are those of Python's `json`. msgspec is three times as fast, and gives the same
values for all that it accepts, so `json` gets only what it refuses: NaN, Infinity, lone surrogates,
a BOM, and bad lines.
"""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from mploader.data.columns.types import Column, Rows
from mploader.io.damage import Damage, Refusal, TooLarge, unless_unreadable
from mploader.io.files import File
from mploader.io.placeholders import refuse_placeholder
from mploader.sources.formats.text import Lines
from mploader.sources.records.format import NO_STOP, Decoder, Slab
from mploader.sources.records.habits import tally

_RECORDS_ARRAY = re.compile(rb'\s*\[\s*[{"]')
_INDENTED_JSON = re.compile(rb"\s*(\[|\{)[ \t]*[\r\n]+\s*[^\s]")
_ONE_DOCUMENT = (
    "it looks like one JSON document, and not one value a line. Read it with json.load, and give "
    "that to Dataset.from_source"
)


@dataclass(frozen=True, kw_only=True)
class JsonLines(Lines):
    kind = "from_jsonl"

    check_document: bool = True

    def decoder(self, file: File) -> Decoder:
        head = self._check_start(file).removeprefix(codecs.BOM_UTF8)
        if self.check_document:
            self._refuse_one_document(file, head)
        text, parse = self.text_decoder(file), json.JSONDecoder().decode

        def decode(line: bytes) -> Any:
            try:
                return parse(text(line))
            except json.JSONDecodeError as error:
                reason = f"bad JSON at column {error.colno}: {error.msg}"
            if self.check_document and tally(self, file, "document", is_piece).is_habit:
                raise self.misreading(
                    f"{reason}; {_ONE_DOCUMENT}. If its lines are damaged, check_document=False "
                    "lets ignore_errors skip them"
                )
            raise Damage(reason)

        def is_piece(line: bytes) -> bool | None:
            """Whether it is cut from a larger document, where the items of a list end or begin."""
            try:
                parse(text(line))
            except (ValueError, RecursionError, Damage):
                return line.rstrip().endswith((b",", b"[", b"]")) or line.startswith(b",") or None
            return False

        return Decoder(
            decode,
            lambda line: line.removeprefix(codecs.BOM_UTF8).strip(),
            b" \t\r\n\v\f" + codecs.BOM_UTF8[:1],
            decode_all=partial(_values, lambda line: parse(text(line))) if self._is_utf8 else None,
        )

    def _check_page(self, file: File, head: bytes) -> None:
        refuse_placeholder(head)

    def _refuse_one_document(self, file: File, head: bytes) -> None:
        """An indented one has lines that are values by chance, so the whole file is refused."""
        if _INDENTED_JSON.match(head):
            raise Refusal(_ONE_DOCUMENT)
        line = self._only_line(file) if head.lstrip().startswith(b"[") else None
        # A short shard may well have one list of numbers, but `json.dump` writes no line ending.
        if line is not None and (_RECORDS_ARRAY.match(head) or line.endswith(b"]")):
            raise Refusal(
                f"{_ONE_DOCUMENT}; or, if its list is one element, pass check_document=False"
            )

    def _only_line(self, file: File) -> bytes | None:
        with self.open(file, peek=True) as data, unless_unreadable():
            lines = (line for raw in self.lines(file, data, 0, NO_STOP, 0) for line in raw.records)
            filled = (line for line in lines if type(line) is not bytes or line.strip())
            first = next(filled, None)
            if type(first) is bytes and not list(islice(filled, 1)):
                return first
        return None

    def too_large(self) -> Damage:
        return TooLarge(
            f"{super().too_large()}, and is not one JSON document in place of one value a line"
        )


def _values(parse: Callable[[bytes], Any], lines: Sequence[bytes]) -> Column | None:
    """None if a line is bad. `parse` is for those that msgspec refuses."""
    import msgspec

    decoder, refused = msgspec.json.Decoder(), (msgspec.DecodeError, ValueError, RecursionError)
    if isinstance(lines, Slab) and _are_in_braces(lines):
        with suppress(*refused):
            # It takes any white space for a line's end, so two values on a line show as one too many.
            if len(values := decoder.decode_lines(lines.view())) == len(lines):
                return Rows(values)
    values, decoded = [], map(decoder.decode, lines)
    while True:
        with suppress(*refused):
            values.extend(decoded)  # After an error it has what came before, and `map` goes on.
            return Rows(values)
        try:
            values.append(parse(lines[len(values)]))
        except (ValueError, RecursionError, Damage):
            return None


def _are_in_braces(lines: Slab) -> bool:
    """Then no value can span two lines, since none has a `}` and a `{` with no comma between."""
    codes, lasts = lines.codes, lines.bounds[1:] - 1
    if (lines.first_bytes() != ord("{")).any():
        return False
    for ending in b"\n\r":
        lasts -= codes[lasts] == ending
    return bool((codes[lasts] == ord("}")).all())
