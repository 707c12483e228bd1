"""Reading gzip (RFC 1952) with ISA-L, which inflates twice as fast as zlib.

ISA-L stops a little short of a cut or of damage. So a file that is not sound is read again by the
standard library, which gives the rest and the error. isal's own file cannot serve: it reads 512 kB
ahead, which every lane would hold.
"""

import gzip
import io
import os
import struct
from collections.abc import Generator, Iterator
from itertools import repeat
from typing import Any

from isal import igzip_lib

_SIGNATURE = b"\x1f\x8b\x08"
_HAS_CRC, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 2, 4, 8, 16
_IN_BYTES, _OUT_BYTES = 1 << 15, 1 << 16
"""Damage loses the output of the call that meets it, so calls do not depend on the reader's."""


def open_gzip(stream: Any) -> Any:
    """All the members of a file, one after another."""
    return io.BufferedReader(_Inflated(stream)) if stream.seekable() else _by_zlib(stream)


def _by_zlib(stream: Any) -> gzip.GzipFile:
    return gzip.GzipFile(fileobj=stream, mode="rb")


class _Inflated(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._begin()

    def _begin(self) -> None:
        self._pieces, self._ready, self._offset = _pieces(self._stream), memoryview(b""), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or memoryview(next(self._pieces))
        count = min(len(buffer), len(ready))
        buffer[:count], self._ready = ready[:count], ready[count:]
        self._offset += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self._offset}[whence]
        if offset < self._offset:
            self._stream.seek(0)
            self._begin()
        while self._offset < offset and self.read(min(_OUT_BYTES, offset - self._offset)):
            pass
        return self._offset


def _pieces(stream: Any) -> Iterator[bytes]:
    """Empty ones mean the end, so that a generator which an error has ended cannot pass for that."""
    members = _Members(stream)
    try:
        yield from members.pieces()
    except (_NotSound, igzip_lib.IsalError):  # type: ignore[misc]  # Its stub has no class.
        stream.seek(0)
        file = _by_zlib(stream)
        file.seek(members.given)
        while True:
            yield file.read1(_OUT_BYTES)
    yield from repeat(b"")


class _NotSound(Exception):
    pass


class _Members:
    def __init__(self, stream: Any) -> None:
        self._stream, self._unread, self.given = stream, b"", 0

    def _piece(self) -> bytes:
        piece, self._unread = self._unread or self._stream.read(_IN_BYTES), b""
        return piece

    def _take(self, count: int) -> bytes:
        while len(self._unread) < count:
            if not (piece := self._stream.read(_IN_BYTES)):
                raise _NotSound
            self._unread += piece
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def pieces(self) -> Iterator[bytes]:
        while True:
            self._skip_header()
            before = self.given
            crc = yield from self._inflate()
            if self._take(8) != struct.pack("<II", crc, (self.given - before) & 0xFFFFFFFF):
                raise _NotSound
            while not (rest := (piece := self._piece()).lstrip(b"\0")):  # Some writers pad.
                if not piece:
                    return
            self._unread = rest

    def _skip_header(self) -> None:
        if not (header := self._take(10)).startswith(_SIGNATURE):
            raise _NotSound
        if header[3] & _HAS_EXTRA:
            self._take(int.from_bytes(self._take(2), "little"))
        for text in (_HAS_NAME, _HAS_COMMENT):
            while header[3] & text and self._take(1) != b"\0":
                pass
        if header[3] & _HAS_CRC:
            self._take(2)

    def _inflate(self) -> Generator[bytes, None, int]:
        """Returns the CRC of what it gave."""
        codec = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP_NO_HDR)
        while not codec.eof:
            piece = self._piece() if codec.needs_input else b""
            if data := codec.decompress(piece, _OUT_BYTES):
                self.given += len(data)
                yield data
            elif codec.needs_input and not piece:
                raise _NotSound
        self._unread = codec.unused_data
        return codec.crc
