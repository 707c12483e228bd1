"""The size of a dictionary of texts, and its longest value, from the bytes of its page.

pyarrow shows a dictionary only after it has hashed each value, which takes as long as to decode them.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array

_CODECS = {"SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli", "LZ4": "lz4_raw"}
_MOST_PAGE_BYTES = 8 << 20
_FIELD = rb"\x15([\x80-\xff]{0,4}[\x00-\x7f])"
_HEADER = re.compile(rb"\x15\x04%b%b(?:%b\x3c|\x4c)%b" % ((_FIELD,) * 4))
"""In Thrift's compact protocol: a dictionary page, its unpacked and stored bytes, a CRC, and its size."""
_HEADER_BYTES = 32


class Dictionary(NamedTuple):
    size: int
    longest: int


def dictionary_of(chunk: Any, read: Callable[[int, int], bytes]) -> Dictionary | None:
    """None for a page that is not of the usual kind. `read` gives so many bytes from an offset."""
    start = chunk.dictionary_page_offset
    if not start or "DELTA_BYTE_ARRAY" in chunk.encodings:
        return None
    if not 0 < (size := chunk.data_page_offset - start) <= _MOST_PAGE_BYTES:
        return None
    values = _unpacked(read(start, size), chunk.compression)
    return None if values is None else _measured(values)


def size_of_dictionary(chunk: Any, read: Callable[[int, int], bytes]) -> int | None:
    """The number of its values, from the page's header alone."""
    header = _HEADER.match(read(chunk.dictionary_page_offset, _HEADER_BYTES))
    return None if header is None else _number(header[4])


def _number(field: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(field)) >> 1


def _unpacked(page: bytes, compression: str) -> Array | None:
    import pyarrow

    if (header := _HEADER.match(page)) is None:
        return None
    unpacked, stored = _number(header[1]), _number(header[2])
    if not (0 < stored < len(page) and 4 <= unpacked <= _MOST_PAGE_BYTES):
        return None
    body = memoryview(page)[-stored:]
    if compression in _CODECS:
        try:
            body = pyarrow.decompress(body, unpacked, _CODECS[compression])
        except (pyarrow.ArrowException, OSError):
            return None  # Reading the column reports it.
    return np.frombuffer(body, np.uint8) if len(body) == unpacked else None


def _measured(page: Array) -> Dictionary | None:
    """Each value follows four bytes of length, which end in two zeros or more unless it is long.

    Text seldom has those, so they show where values start. That is only a guess, until each length
    is seen to lead to the next start.
    """
    is_zero = np.append(page == 0, False)
    starts = np.flatnonzero(is_zero[2:-2] & is_zero[3:-1] & ~is_zero[4:])
    if not len(starts) or starts[0]:
        return None
    lengths = page[starts] + 256 * page[starts + 1].astype(np.int64)
    is_chain = np.array_equal(starts + 4 + lengths, np.append(starts[1:], len(page)))
    return Dictionary(len(starts), int(lengths.max())) if is_chain else None
