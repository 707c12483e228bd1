"""The bytes of a file, as formats read them."""

from collections.abc import Iterator
from typing import Any

from mploader.graph import Context
from mploader.graph.measuring.heartbeat import beat
from mploader.io.damage import Damage, note_read_error

_MOST_AT_ONCE = 1 << 22
_LEAST_BYTES_AT_ONCE, _FIRST_BYTES_AT_ONCE, _BYTES_AT_ONCE = 1 << 12, 1 << 15, 1 << 20
_MOST_BUFFERED = 1 << 18


class ByteStream:
    """A stream that gives all the bytes before an error, and only then raises it.

    It can seek if its `size` is known.
    """

    def __init__(self, stream: Any, size: int | None = None) -> None:
        self.size = size
        self.offset = 0
        self._most_bytes = self._first_bytes = _BYTES_AT_ONCE
        self._run_start = 0
        """The offset of the last seek."""
        self._buffer, self._used = b"", 0
        self._stream = stream
        self._read = stream.read if size is not None else getattr(stream, "read1", stream.read)
        self._error: Exception | None = None

    def limit(self, context: Context) -> None:
        """Reads no more at once than the stream that it feeds may hold, or is likely to want."""
        self._most_bytes = max(_LEAST_BYTES_AT_ONCE, min(self._most_bytes, context.read_bytes))
        if context.ramps_up:
            self._first_bytes = max(_LEAST_BYTES_AT_ONCE, _FIRST_BYTES_AT_ONCE // context.fan_in)

    def allow(self, nbytes: int) -> None:
        """Reads more at once than is usual, unless `limit` has found that it must read less."""
        if self._most_bytes == self._first_bytes == _BYTES_AT_ONCE:
            self._most_bytes = self._first_bytes = nbytes

    @property
    def bytes_at_once(self) -> int:
        """How much a format should read or gather before it hands records on.

        It doubles from read to read, since each costs the ops above about as much as 100 kB do.
        """
        return min(self._most_bytes, self._first_bytes + self.offset - self._run_start)

    def read(self, count: int) -> bytes:
        """Fewer than `count` bytes only at the end or before an error. Recoded text may give more."""
        start = self._used
        if start + count <= len(self._buffer):
            self._used += count
            self.offset += count
            return self._buffer[start : start + count]
        pieces = [self._buffer[start:]] if start < len(self._buffer) else []
        count -= len(self._buffer) - start
        self.offset += len(self._buffer) - start
        self._buffer, self._used = b"", 0
        # Small reads in a row are served from ever larger ones. A decompressor has its own buffer.
        ahead = (
            0
            if self.size is None or count >= _LEAST_BYTES_AT_ONCE
            else min(_MOST_BUFFERED, self._most_bytes, (self.offset - self._run_start) // 4)
        )
        beat()
        try:
            while count > 0 and self._error is None:
                if not (piece := self._read(min(max(count, ahead), _MOST_AT_ONCE))):
                    break
                if len(piece) > count and ahead:
                    self._buffer, self._used, piece = piece, count, piece[:count]
                pieces.append(piece)
                count -= len(piece)
                self.offset += len(piece)
        except Exception as error:
            self._error = note_read_error(error)
        if self._error is not None and count and not pieces:
            raise self._error
        return b"".join(pieces)

    def peek(self, count: int) -> bytes:
        """As `read`, but they will be read again."""
        data = self.read(count)
        self._buffer, self._used = data + self._buffer[self._used :], 0
        self.offset -= len(data)
        return data

    def exactly(self, count: int, what: str) -> bytes:
        data = self.read(count)
        if len(data) < count:
            raise self._error or Damage(f"the file is cut off in the middle of {what}")
        return data

    def skip(self, count: int, what: str) -> None:
        if self.size is None:
            while count:
                count -= len(self.exactly(min(count, _MOST_AT_ONCE), what))
        elif self.offset + count > self.size:
            raise Damage(f"the file is cut off in the middle of {what}")
        else:
            self.seek(self.offset + count)

    def skipping(self, count: int, what: str) -> Iterator[None]:
        """As `skip`. Where that takes reading, it yields between pieces."""
        while self.size is None and count > _MOST_AT_ONCE:
            yield None
            self.skip(_MOST_AT_ONCE, what)
            count -= _MOST_AT_ONCE
        self.skip(count, what)

    def seek(self, offset: int) -> None:
        if 0 <= offset - self.offset <= len(self._buffer) - self._used:
            self._used += offset - self.offset
            self.offset = offset
        elif 0 < offset - self.offset < _LEAST_BYTES_AT_ONCE and offset <= (self.size or 0):
            self.exactly(offset - self.offset, "a record")  # Padding does not end a run of reads.
        else:
            self._buffer, self._used = b"", 0
            self.offset = self._run_start = self._stream.seek(offset)
