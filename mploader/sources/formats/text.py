"""`from_text`, and the cutting of bytes into lines that `from_jsonl` and `from_csv` use too.

A file's first bytes tell if it is not text in the encoding that it is read in.
"""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from mploader.data.columns.types import Column, Indices, Rows
from mploader.io.byte_stream import ByteStream
from mploader.io.compression import compression_hint
from mploader.io.damage import Damage, Misreading, Refusal
from mploader.io.files import File
from mploader.io.placeholders import HEAD_BYTES, is_web_page, refuse_placeholder
from mploader.io.recent import Recent
from mploader.sources.records.format import (
    OVERSHOOT_BYTES,
    Decoder,
    Format,
    RawRecords,
    Slab,
)
from mploader.sources.records.habits import BINARY, tally

_DECOMPRESSED_BYTES = 1 << 17
_MOST_LINES = 4096
_ENDINGS_SAMPLE_BYTES = 1 << 20
_LONE_CR = re.compile(rb"\r(?!\r*(\n|\Z))")
_HTML_NAME = re.compile(r"\.x?html?(\.\w+)?\Z", re.I)

# Leaves a lone surrogate, which fails later as the one line that it is in.
codecs.register_error("mploader.mark", lambda error: ("\udcff", error.end))
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: 32,
    codecs.BOM_UTF32_BE: 32,
    codecs.BOM_UTF16_LE: 16,
    codecs.BOM_UTF16_BE: 16,
}
_OTHER_SOURCES = {b"PAR1\x15": "from_parquet", b"\x93NUMPY": "from_npy"}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x80-\xff]")

_endings = Recent(lambda: 256)


def _line_bounds(buffer: bytes, is_last: bool, ends_at_cr: Callable[[], bool]) -> Indices:
    """Zero, and the end of each whole line. One that ends in the buffer's last CR may go on with LF."""
    codes = np.frombuffer(buffer, np.uint8)
    is_end = codes == ord("\n")
    if b"\r" in buffer:
        is_lone = (codes[:-1] == ord("\r")) & ~is_end[1:]
        if is_lone.any() and ends_at_cr():
            is_end[:-1] |= is_lone
    is_end[-1:] |= is_last
    return np.concatenate([[0], np.flatnonzero(is_end) + 1])


def _extended(rest: bytes, data: ByteStream, size: int) -> bytes:
    """With about `size` more bytes, or with none at the end."""
    if data.size is not None:
        return rest + data.read(size)
    # A decompressor loses the output of the call that meets damage, so its calls never vary.
    pieces = [rest, data.read(_DECOMPRESSED_BYTES)]
    with suppress(Exception):  # The stream keeps an error, and raises it at the next read.
        for _ in range(size // _DECOMPRESSED_BYTES - 1):
            pieces.append(data.read(_DECOMPRESSED_BYTES))
    return b"".join(pieces)


class _Recoded:
    """Text in an encoding whose line ends are not ASCII's, as UTF-8."""

    def __init__(self, data: ByteStream, encoding: str) -> None:
        self._data = data
        self._decoder = codecs.getincrementaldecoder(encoding)("mploader.mark")

    def read(self, count: int) -> bytes:
        while True:
            piece = self._data.read(count)
            text = self._decoder.decode(piece, final=not piece)
            if text or not piece:
                return text.encode("utf-8", "surrogatepass")


@dataclass(frozen=True, kw_only=True)
class Lines(Format):
    kind: ClassVar[str] = "from_text"
    unit = "line"
    finds_start: ClassVar[bool] = True
    read_bytes: ClassVar[int] = 1 << 20

    encoding: str = "utf-8"
    newline: str | None = None
    """With "\\r", a lone CR ends a line as LF does. None goes by each file's start."""
    allow_html: bool = False
    check_encoding: bool = True
    misreading: type[Damage] = Misreading
    """What is raised for a file that is written in another way than it is read."""

    @property
    def _is_wide(self) -> bool:
        return b"\r\n".decode(self.encoding, "replace") != "\r\n"

    @property
    def _is_utf8(self) -> bool:
        """Whether its lines are, as `read` gives them."""
        return self._is_wide or codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    @property
    def layout(self) -> tuple[Any, ...]:
        return *super().layout, self.encoding, self.newline

    def for_counting(self) -> Format:
        return Lines(
            encoding=self.encoding, newline=self.newline, max_record_bytes=self.max_record_bytes
        )

    def can_seek(self, file: File) -> bool:
        return file.compression is None and not self._is_wide

    @contextmanager
    def open(self, file: File, peek: bool = False) -> Iterator[ByteStream]:
        with file.open(peek) as data:
            yield ByteStream(_Recoded(data, self.encoding)) if self._is_wide else data

    def read(
        self, file: File, data: ByteStream, start: int, stop: int, skim: bool
    ) -> Iterator[RawRecords]:
        for raw in self.lines(file, data, start, stop, stop):
            # Short lines take many times their size as objects.
            parts = max(1, -(-len(raw.starts) // _MOST_LINES))
            for span in pairwise(len(raw.starts) * part // parts for part in range(parts + 1)):
                yield raw.select(slice(*span)) if parts > 1 else raw

    def ends_at_cr(self, file: File) -> bool:
        """Whether a lone CR ends a line. The file's start decides, so that all of its readers agree."""
        if self.newline is not None:
            return self.newline == "\r"
        return _endings.get(self, file.path, partial(self._starts_with_cr_lines, file))

    def _starts_with_cr_lines(self, file: File) -> bool:
        with self.open(file, peek=True) as data:
            sample = data.read(HEAD_BYTES)
            if b"\n" not in sample or _LONE_CR.search(sample.partition(b"\n")[0]):
                sample += data.read(_ENDINGS_SAMPLE_BYTES - len(sample))
        sample = self._without_values(sample)
        first, has_lf, _ = sample.partition(b"\n")
        if not (has_lf and _LONE_CR.search(first)):
            return not has_lf and b"\r" in first
        if len(_LONE_CR.findall(sample)) <= sample.count(b"\n"):
            return False
        raise Refusal(
            "it has both LF and lone carriage returns, and either may be what ends its lines. Pass "
            'newline="\\n" if only LF does, or newline="\\r" if both do'
        )

    def _without_values(self, sample: bytes) -> bytes:
        """Without the parts in which neither CR nor LF ends a record."""
        return sample

    def lines(
        self, file: File, data: ByteStream, start: int, stop: int, likely_stop: int
    ) -> Iterator[RawRecords]:
        ends_at_cr = partial(self.ends_at_cr, file)
        # From the byte before `start`, the first line is always the end of somebody else's.
        data.seek(max(0, start - 1))
        offset, rest, foreign, has_refused = data.offset, b"", start > 0, False
        while offset < stop:
            size = min(self.read_bytes, data.bytes_at_once)
            # A little more at once spares a run of only a block's last few lines.
            if (left := abs(likely_stop - data.offset) + OVERSHOOT_BYTES) < size + size // 4:
                size = left
            buffer = _extended(rest, data, max(size, min(len(rest), self.max_record_bytes)))
            bounds = _line_bounds(buffer, is_last := len(buffer) == len(rest), ends_at_cr)
            offsets, rest = bounds + offset, buffer[bounds[-1] :]
            if foreign and len(bounds) > 1:
                bounds, offsets, foreign = bounds[1:], offsets[1:], False
            offset = int(offsets[-1])
            if count := int(np.searchsorted(offsets[:-1], stop)):
                lines = self._within_limit(Slab(buffer, bounds[: count + 1]))
                yield RawRecords(lines, offsets[:count], offsets[1 : count + 1])
            if len(rest) > self.max_record_bytes + 2 and not foreign and offset < stop:
                yield RawRecords.of([self.too_large()], [offset], [offset + 1])
                foreign = has_refused = True
            if foreign and rest:
                offset, rest = offset + len(rest) - 1, rest[-1:]
                if has_refused:  # So that a worker sends the error before it finds the line's end.
                    yield RawRecords.of([], [], [])
            if is_last:
                return

    def _within_limit(self, lines: Slab) -> Sequence[Any]:
        limit = self.max_record_bytes
        if lines.bounds[-1] <= limit or np.diff(lines.bounds).max() <= limit:
            return lines
        return [
            line if len(line.removesuffix(b"\n").removesuffix(b"\r")) <= limit else self.too_large()
            for line in lines
        ]

    def _check_start(self, file: File) -> bytes:
        """Refuses a file that is plainly not text of this encoding. Returns its first bytes."""
        try:
            with self.open(file, peek=True) as data:
                head = data.read(HEAD_BYTES)
            refuse_other_content(head)
        except Refusal as error:
            raise self.misreading(*error.args) from None
        refuse_placeholder(head, allow_html=True)
        if is_web_page(head):
            self._check_page(file, head)
        if _LONE_CR.search(head):
            self.ends_at_cr(file)  # If that is in doubt, no block of the file is read.
        return head

    def _check_page(self, file: File, head: bytes) -> None:
        """HTML is text like any other, unless a web server sends it under another kind of name."""
        is_served = not file.system.protocols.isdisjoint(["http", "https"])
        if is_served and not (self.allow_html or _HTML_NAME.search(file.path.partition("?")[0])):
            raise Damage(
                "the server sent an HTML page, which may ask for a sign-in; check the URL and your "
                "credentials. If the page is the text that you want, read it with "
                "from_text(..., allow_html=True)"
            )

    def text_decoder(self, file: File) -> Callable[[bytes], str]:
        encoding = "utf-8" if self._is_wide else self.encoding

        def decode(line: bytes) -> str:
            try:
                # Files that were joined with `cat` have a BOM wherever one of them began.
                return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode(encoding)
            except UnicodeDecodeError as error:
                where = f"it is not valid {self.encoding} at byte {error.start + 1} of the line"
            advice = 'pass its encoding, such as encoding="cp1252"'
            judge = partial(_has_other_encoding, encoding=encoding)
            if (
                self.check_encoding
                and judge(line)
                and tally(self, file, "encoding", judge).is_habit
            ):
                raise self.misreading(
                    f"{where}, like most of the file's lines that are not ASCII; {advice}. If "
                    "those lines are damaged, check_encoding=False lets ignore_errors skip them"
                )
            raise Damage(f"{where}; if the file is sound, {advice}")

        return decode

    def decoder(self, file: File) -> Decoder:
        has_mark = self._check_start(file).startswith(codecs.BOM_UTF8)
        return Decoder(
            self.text_decoder(file),
            codecs.BOM_UTF8.__ne__ if has_mark else None,
            codecs.BOM_UTF8[:1],
            decode_all=_texts if self._is_utf8 else None,
        )


def _texts(lines: Sequence[bytes]) -> Column | None:
    """None if they hold a BOM or invalid bytes, or end in lone CRs."""
    if not isinstance(lines, Slab):
        return None
    try:
        text = str(lines.view(), "utf-8")
    except UnicodeDecodeError:
        return None
    texts = text.split("\n")
    if text.endswith("\n"):
        texts.pop()
    if len(texts) != len(lines) or "\ufeff" in text:
        return None
    return Rows([each.rstrip("\r") for each in texts] if "\r" in text else texts)


def _has_other_encoding(line: bytes, encoding: str) -> bool | None:
    if line.isascii():
        return None
    try:
        line.removeprefix(codecs.BOM_UTF8).decode(encoding)
    except UnicodeDecodeError:
        return not BINARY.search(line)
    return False


def refuse_other_content(head: bytes) -> None:
    if hint := compression_hint(head):
        raise Refusal(f"it is not text: {hint}")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise Refusal("it is not text, but a tar archive; read it with from_tar, or unpack it")
    for signature, source in _OTHER_SOURCES.items():
        if head.startswith(signature):
            raise Refusal(f"it is not text; read it with {source}")
    for mark, bits in _WIDE_MARKS.items():
        if head.startswith(mark):
            raise Refusal(f'it is UTF-{bits} text, so pass encoding="utf-{bits}"')
    if b"\0" in head:
        fit, name = max(
            (_fit(head, f"utf-{bits}-{end}"), f"utf-{bits}-{end}")
            for bits in (16, 32)
            for end in ("le", "be")
        )
        if fit >= 0.5:
            raise Refusal(f'it is {name[:6].upper()} text with no BOM, so pass encoding="{name}"')


def _fit(head: bytes, encoding: str) -> float:
    """How sure it is that bytes with NULs among them are text in a wide encoding."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < HEAD_BYTES)
    except UnicodeDecodeError:
        return 0.0
    if len(text) < 2 or not all(c.isprintable() or c.isspace() for c in text):
        return 0.0
    ascii_fraction = sum(map(str.isascii, text)) / len(text)
    # Other scripts have few NULs, but then their bytes do not look like ASCII text either.
    other_script = ("\n" in text or " " in text) and _CONTROL.search(head)
    return 0.5 + ascii_fraction / 2 if other_script or ascii_fraction >= 0.5 else 0.0
