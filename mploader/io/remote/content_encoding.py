"""Files that a store sends compressed, with a `Content-Encoding`.

The file is what comes out, so that it gives the elements and states of the file that was uploaded. Its
size must then be counted, and it can only be read from its start.
"""

import io
from collections.abc import Callable
from typing import Any

from mploader.io.compression import compression_of, decompressed
from mploader.io.remote.retries import Changed
from mploader.io.remote.services import Body
from mploader.io.remote.versions import encoding_in

_PIECE_BYTES = 1 << 19
_GZIP_MAGIC = b"\x1f\x8b"
_MAGICS = {"gzip": _GZIP_MAGIC, "zstd": b"\x28\xb5\x2f\xfd"}


def must_decode(path: str, version: str | None, compression: str | None) -> bool:
    """Not where the encoding only repeats the file's own compression, as for many a stored `.gz`."""
    if not (encoding := encoding_in(version)):
        return False
    return encoding not in (compression, compression_of(path.partition("?")[0], "infer"))


class UnpackedAgain:
    """A decompressor's output, unpacked once more if the encoding that repeats it is a second layer.

    Only the content tells that from a mere label. The first read shows it, so no other file pays.
    """

    def __init__(self, stream: Any, compression: str, encoding: Callable[[], str | None]) -> None:
        self._stream, self._compression, self._encoding = stream, compression, encoding
        self._magic = _MAGICS.get(compression)

    def read(self, count: int) -> bytes:
        stream, magic, self._magic = self._stream, self._magic, None
        data: bytes = getattr(stream, "read1", stream.read)(count)
        if not (magic and data):
            return data
        head = data if len(data) >= len(magic) else data + stream.peek(len(magic))
        if not head.startswith(magic) or self._encoding() != self._compression:
            return data
        stream.seek(0)
        self._stream = decompressed(stream, self._compression)
        return self.read(count)

    def seek(self, offset: int) -> int:
        if offset and self._magic:
            self.read(1)
        return int(self._stream.seek(offset))


class _Stored(io.RawIOBase):
    def __init__(self, body: Body) -> None:
        self._body, self._rest, self.timeout = body, memoryview(b""), 0.0

    def readable(self) -> bool:
        return True

    def starts_with(self, magic: bytes) -> bool:
        while len(self._rest) < len(magic) and (data := self._body.read(self.timeout)):
            self._rest = memoryview(bytes(self._rest) + data)
        return self._rest[: len(magic)] == magic

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(self._body.read(self.timeout))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def decoded(body: Body, size: int | None) -> Body:
    """Of an answer with a whole file, which must have `size` bytes once it is unpacked."""
    encoding, stored = encoding_in(body.entry.version), _Stored(body)
    stream: Any = None
    total = 0

    def opened() -> Any:
        if encoding not in ("gzip", "zlib", "zstd"):
            raise OSError(f"its Content-Encoding is {encoding}; store it plain, or with gzip")
        if encoding == "gzip" and not stored.starts_with(_GZIP_MAGIC):
            return stored  # A whole folder is often uploaded with that label.
        return decompressed(io.BufferedReader(stored), encoding)

    def read(timeout: float) -> bytes:
        nonlocal stream, total
        stored.timeout = timeout
        stream = stream or opened()
        try:
            data: bytes = stream.read(_PIECE_BYTES)
            total += len(data)
            # The reader stops at `size`, so it would never see more, nor the checksum at the end.
            if (
                size is not None
                and (total >= size or not data)
                and (total != size or stream.read(1))
            ):
                raise Changed(f"its size has changed from {size:,} bytes")
        except EOFError:
            if body.entry.size is None:  # With no length, a drop looks like the end.
                raise ConnectionError("the answer ended in the middle of the file") from None
            raise
        return data

    return Body(0, body.entry._replace(size=None), read, body.close)
