"""Telling, from its first bytes, that a file is not text in the encoding that it is read in."""

import codecs
import re

from mploader.io.compression import compression_hint
from mploader.io.damage import Damage

HEAD_BYTES = 512
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: 32,
    codecs.BOM_UTF32_BE: 32,
    codecs.BOM_UTF16_LE: 16,
    codecs.BOM_UTF16_BE: 16,
}
_OTHER_SOURCES = {b"PAR1\x15": "from_parquet", b"\x93NUMPY": "from_npy"}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x80-\xff]")


def refuse_other_content(head: bytes) -> None:
    if hint := compression_hint(head):
        raise Damage(f"it is not text: {hint}")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise Damage("it is not text, but a tar archive; read it with from_tar, or unpack it")
    for signature, source in _OTHER_SOURCES.items():
        if head.startswith(signature):
            raise Damage(f"it is not text; read it with {source}")
    for mark, bits in _WIDE_MARKS.items():
        if head.startswith(mark):
            raise Damage(f'it is UTF-{bits} text, so pass encoding="utf-{bits}"')
    if b"\0" in head:
        fit, name = max(
            (_fit(head, f"utf-{bits}-{end}"), f"utf-{bits}-{end}")
            for bits in (16, 32)
            for end in ("le", "be")
        )
        if fit >= 0.5:
            raise Damage(f'it is {name[:6].upper()} text with no BOM, so pass encoding="{name}"')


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
