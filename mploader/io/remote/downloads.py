"""Reading ahead in remote files.

Whoever knows which range will be read starts a *download* of it with `prefetch`. That is parked until
a reader comes to one of its offsets. A read that finds none makes a request of its own.
"""

import errno
import io
import os
import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mploader.graph.measuring.heartbeat import beat
from mploader.io.remote.access import Access, current, side_by_side
from mploader.io.remote.fetching import MOST_STREAMS, Remote, fetcher_for

_MOST_PARKED = 256
_MOST_PARKED_BYTES = 1 << 28
_WORTH_SKIPPING_BYTES = 1 << 22
_FIRST_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 1 << 12, 1 << 23
_MERGED_GAP_BYTES = 1 << 10


class ByteRange(NamedTuple):
    start: int
    end: int
    ahead: int
    """How far it may run ahead of its reader."""
    keep: int = 0
    """How much stays behind its reader."""
    goes_on: bool = False
    """Whether another reader will take over where the first stops."""
    streams: int = MOST_STREAMS
    """If the process has so many requests open, it is fetched `ahead` bytes at a time."""


class Download:
    """A thread fetches for it while there is room."""

    def __init__(self, file: Remote, span: ByteRange, access: Access) -> None:
        self.file, self.span, self.process = file, span, os.getpid()
        self._fetcher = fetcher_for(file, access, span.ahead, span.streams)
        self._starts: list[int] = []
        self._pieces: list[bytes] = []
        self._first = self._position = self._fetched = span.start
        self._error: BaseException | None = None
        self._running = False
        self._changed = threading.Condition()
        self._resume()

    def covers(self, offset: int) -> bool:
        return self._first <= offset < min(self.span.end, self._fetched + _WORTH_SKIPPING_BYTES)

    @property
    def nbytes(self) -> int:
        return min(self.span.ahead + self.span.keep, self.span.end - self._first)

    def _wants(self, ahead: int) -> bool:
        is_due = self._fetched < self._position + ahead or not self._fetcher.may_rest
        return is_due and self._fetched < self.span.end and self._fetcher.is_wanted

    def _resume(self) -> None:
        if not self._running and self._error is None and self._wants(self.span.ahead // 2 + 1):
            self._running = True
            threading.Thread(target=self._run, name="mploader download", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                data, error = self._fetcher.read(self._fetched, self.span.end), None
            except Exception as caught:
                data, error = b"", caught
            with self._changed:
                if data:
                    self._starts.append(self._fetched)
                    self._pieces.append(data)
                self._fetched, self._error = self._fetched + len(data), error
                self._running = error is None and self._wants(self.span.ahead)
                self._changed.notify_all()
                if not self._running:
                    if not self._fetcher.is_wanted:
                        self._fetcher.close()
                    return

    def read(self, offset: int, count: int, keep_all: bool) -> memoryview:
        """Up to `count` bytes, and at least one. After an error, the next call tries anew."""
        with self._changed:
            self._position = offset
            self._resume()
            while offset >= self._fetched:
                if (error := self._error) is not None:
                    self._error = None
                    raise error
                beat()
                self._changed.wait(0.05)
            index = bisect_right(self._starts, offset) - 1
            data = memoryview(self._pieces[index])[offset - self._starts[index] :][:count]
            if (
                not keep_all
                and (old := bisect_right(self._starts, offset - self.span.keep) - 1) > 0
            ):
                del self._starts[:old], self._pieces[:old]
                self._first = self._starts[0]
            return data

    def close(self) -> None:
        if self.process != os.getpid():
            _inherited.append(self)
            return
        with self._changed:
            self._fetcher.is_wanted = False
            if not self._running:
                self._fetcher.close()


_inherited: list[Download] = []
"""Those of a fork's parent, whose connections would be closed if they were collected."""


def _parked(access: Access, file: Remote, offset: int) -> Download | None:
    found: list[Download] = [
        each
        for each in list(access.parked)
        if each.file.path == file.path and each.file == file and each.process == os.getpid()
    ]
    return max(
        (each for each in found if each.covers(offset)),
        key=lambda each: each.span.end,
        default=None,
    )


def _park(access: Access, download: Download) -> None:
    access.parked[download] = None
    parked = list(access.parked)
    size = sum(each.nbytes for each in parked)
    for count, oldest in enumerate(parked[:-1]):
        if size <= _MOST_PARKED_BYTES and len(parked) - count <= _MOST_PARKED:
            break
        size -= oldest.nbytes
        if _claim(access, oldest):
            oldest.close()


def _claim(access: Access, download: Download) -> bool:
    with suppress(KeyError):
        del access.parked[download]
        return True
    return False


def _download(access: Access, file: Remote, span: ByteRange) -> Download:
    found = _parked(access, file, span.start)
    if found is not None and found.span.end >= span.end and _claim(access, found):
        return found
    return Download(file, span, access)


def prefetch(file: Remote, spans: Sequence[ByteRange]) -> None:
    access = current()
    for span in spans:
        _park(access, _download(access, file, span))


class RemoteFile(io.RawIOBase):
    """`spans` will be read. With `peek`, what is read stays for the next reader."""

    def __init__(self, file: Remote, spans: Sequence[ByteRange] = (), peek: bool = False) -> None:
        self._file, self._access, self._peek = file, current(), peek
        self._offset, self._window = 0, _FIRST_WINDOW_BYTES
        self._downloads = [_download(self._access, file, span) for span in spans]
        self._own: Download | None = None

    def _download_for(self, offset: int, count: int) -> Download:
        for download in self._downloads:
            if download.covers(offset):
                return download
        if (own := self._own) is not None and own.covers(offset):
            return own
        if (found := _parked(self._access, self._file, offset)) and _claim(self._access, found):
            self._downloads.append(found)
            return found
        # Nobody knows how far this will go, so requests grow for as long as reads follow one another.
        goes_on = own is not None and 0 <= offset - own.span.end < self._window
        self._window = (
            min(self._window * 3 // 2, _LARGEST_WINDOW_BYTES) if goes_on else _FIRST_WINDOW_BYTES
        )
        size = max(count, self._window)
        if own is not None:
            own.close()
        self._own = Download(
            self._file,
            ByteRange(offset, min(self._file.size, offset + size), size, size),
            self._access,
        )
        return self._own

    def read(self, count: int | None = -1) -> bytes:
        left, pieces = self._file.size - self._offset, []
        left = left if count is None or count < 0 else min(left, count)
        while left > 0:
            pieces.append(
                self._download_for(self._offset, left).read(self._offset, left, self._peek)
            )
            self._offset, left = self._offset + len(pieces[-1]), left - len(pieces[-1])
        return b"".join(pieces)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = sought(offset, whence, self._offset, self._file.size)
        return self._offset

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        while self._downloads:
            download = self._downloads.pop()
            if self._peek or download.span.goes_on:
                _park(self._access, download)
            else:
                download.close()
        if self._own is not None:
            self._own.close()
        super().close()


def sought(offset: int, whence: int, now: int, size: int) -> int:
    offset += {os.SEEK_SET: 0, os.SEEK_CUR: now, os.SEEK_END: size}[whence]
    if offset < 0:
        raise OSError(errno.EINVAL, "the file is too short")
    return offset


def merged(ranges: Sequence[tuple[int, int]], gap: int, longest: int) -> list[tuple[int, int]]:
    """The ranges in order, with neighbours joined up to a length of `longest`."""
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and (
            start < result[-1][1]
            or (start - result[-1][1] <= gap and end - result[-1][0] <= longest)
        ):
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def read_ranges(file: Remote, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    def read(start: int, end: int) -> bytes:
        fetcher, pieces = fetcher_for(file, current(), end - start), []
        while start < end:
            pieces.append(fetcher.read(start, end))
            start += len(pieces[-1])
        return b"".join(pieces)

    if not file.has_ranges and current().cache is None:
        return _in_one_pass(file, ranges)
    joined = merged(ranges, _MERGED_GAP_BYTES, _LARGEST_WINDOW_BYTES)
    firsts = [start for start, _ in joined]
    contents = side_by_side(read, firsts, [end for _, end in joined])
    indices = (bisect_right(firsts, start) - 1 for start, _ in ranges)
    return [
        contents[i][start - firsts[i] : end - firsts[i]]
        for i, (start, end) in zip(indices, ranges, strict=True)
    ]


def _in_one_pass(file: Remote, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    contents, end = {}, max((end for _, end in ranges), default=0)
    with RemoteFile(file, [ByteRange(0, end, _WORTH_SKIPPING_BYTES)]) as stream:
        for start, stop in sorted(set(ranges)):
            while stream.tell() < start:
                stream.read(min(start - stream.tell(), _WORTH_SKIPPING_BYTES))
            contents[start, stop] = stream.read(stop - start)
    return [contents[each] for each in ranges]
