"""Reading a remote file for a library that seeks, and does not say how much it will want.

A *run* is a series of reads that follow one another. Each request is about as long as its run so far,
so what is fetched in vain is at most about what is read. A long run is fetched ahead of its reader.
"""

import io
import os
from typing import Any, NamedTuple

from mploader.io.remote.access import current, is_working_for_a_loader
from mploader.io.remote.downloads import ByteRange, Download, sought
from mploader.io.remote.fetching import Remote, ask
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.retries import Changed
from mploader.io.remote.services import Entry, service_of
from mploader.io.remote.versions import encoding_in

HEAD_BYTES = 1 << 16
_LEAST_BYTES, _AHEAD_BYTES, _KEPT_BYTES = 1 << 18, 1 << 22, 1 << 20
_LONG_RUN_GROWTH = 4
_MOST_RUNS = 4
_INDEX_SHARE = 128
"""A run that starts in the last such part of a file is likely to be its index, and to go to the end."""


def first_bytes(system: FileSystem, path: str) -> tuple[Entry, bytes] | None:
    """A file's entry and its start in one request, where the answer tells enough."""
    service, access = service_of(system), current()
    if not service.streams or access.cache is not None:  # The cache may have the start.
        return None

    def request(path: str, timeout: float) -> tuple[Entry, bytes] | None:
        body, head = service.open(path, 0, HEAD_BYTES, timeout), b""
        try:
            if body.start or not body.entry.size or encoding_in(body.entry.version):
                return None
            while len(head) < min(HEAD_BYTES, body.entry.size):
                if not (data := body.read(timeout)):
                    raise ConnectionError(f"the answer ended at byte {len(head):,}")
                access.count(bytes=len(data))
                head += data
        finally:
            body.close()
        return body.entry, head[: body.entry.size]

    try:
        return ask(system, path, request)
    except Changed:  # An empty file has no first byte.
        return None


class _Run(NamedTuple):
    start: int
    download: Download


class RandomAccessFile(io.RawIOBase):
    """`head` is the start of the file. It keeps a few runs, since readers of tracks or columns alternate."""

    def __init__(self, file: Remote, head: bytes) -> None:
        self._file, self._head, self._offset = file, head, 0
        self._access, self._process = current(), os.getpid()
        self._runs: list[_Run] = []
        """The one that was read last is first."""

    def _follow_caller(self) -> None:
        """A file that is kept may be read for another loader, or in a fork, which lacks its threads."""
        is_forked = self._process != os.getpid()
        if is_forked or (is_working_for_a_loader() and current() is not self._access):
            self._end_runs()
            self._access, self._process = current(), os.getpid()

    def _covering(self, offset: int) -> _Run | None:
        for index, run in enumerate(self._runs):
            if run.download.covers(offset):
                self._runs.insert(0, self._runs.pop(index))
                return run
        return None

    def _start_run(self, start: int, offset: int, end: int) -> _Run:
        # Without ranges, each further request would fetch all that is before it.
        end = min(end, self._file.size) if self._file.has_ranges else self._file.size
        span = ByteRange(offset, end, min(end - offset, _AHEAD_BYTES), _KEPT_BYTES)
        self._runs.insert(0, _Run(start, Download(self._file, span, self._access)))
        self._end_runs(_MOST_RUNS)
        return self._runs[0]

    def _run_for(self, offset: int, count: int) -> _Run:
        if run := self._covering(offset):
            return run
        start, size = offset if offset > len(self._head) else 0, self._file.size
        for run in self._runs:
            if 0 <= offset - run.download.span.end < _LEAST_BYTES:
                start = run.start
                self._runs.remove(run)
                run.download.close()
                break
        length = offset - start
        length *= _LONG_RUN_GROWTH if length >= _AHEAD_BYTES else 1
        length = max(count, length, _LEAST_BYTES)
        is_near_end = size - offset <= max(length + _LEAST_BYTES, size // _INDEX_SHARE)
        return self._start_run(start, offset, size if is_near_end else offset + length)

    def expect(self, start: int, end: int) -> None:
        """Starts to fetch what it lacks of a range."""
        self._follow_caller()
        start, end = max(start, len(self._head)), min(end, self._file.size)
        while start < end and (run := self._covering(start)):
            start = run.download.span.end
        if start < end:
            self._start_run(end, start, end)  # Little is wanted past its end.

    def readinto(self, buffer: Any) -> int:
        offset, count = self._offset, min(len(buffer), self._file.size - self._offset)
        if count <= 0:
            return 0
        if offset < len(self._head):
            data = memoryview(self._head)[offset : offset + count]
        else:
            self._follow_caller()
            data = self._run_for(offset, count).download.read(offset, count, False)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = sought(offset, whence, self._offset, self._file.size)
        return self._offset

    def _end_runs(self, kept: int = 0) -> None:
        while len(self._runs) > kept:
            self._runs.pop().download.close()

    def close(self) -> None:
        self._end_runs()
        super().close()
