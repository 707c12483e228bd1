"""Files, wherever fsspec can reach them.

Any number of readers can have a local file open, and each notices when it changes.
"""

from __future__ import annotations

import io
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from mploader.graph.measuring.heartbeat import beat
from mploader.io import recent
from mploader.io.byte_stream import ByteStream
from mploader.io.compression import decompressed
from mploader.io.damage import Damage, note_read_error
from mploader.io.local_versions import check_unchanged, on_this_machine, version_of
from mploader.io.remote.content_encoding import UnpackedAgain
from mploader.io.remote.disk_cache import entry_name
from mploader.io.remote.downloads import ByteRange, RemoteFile, prefetch, read_ranges, sought
from mploader.io.remote.fetching import Remote, stat
from mploader.io.remote.file_system import FileSystem
from mploader.io.remote.versions import best_validator, encoding_in
from mploader.terminal import without_secrets

_MOST_IN_ONE_READ = 1 << 30
"""`pread` stops short of 2 GiB."""


@dataclass(frozen=True)
class File:
    system: FileSystem
    path: str
    size: int
    compression: str | None = None
    listing: int = 0
    """Tells apart the times at which a path was found, between which its content may differ."""
    version: str | None = None
    """When it was found: what `io/remote/versions.py` or `io/local_versions.py` makes."""
    pattern: str = field(default="", repr=False, compare=False)
    """The remote glob among whose matches it was sorted."""

    def __str__(self) -> str:
        return (
            self.path
            if self.system.is_local
            else without_secrets(self.system.exact_url_of(self.path))
        )

    @property
    def remote(self) -> Remote | None:
        if self.system.is_local:
            return None
        listing = self.listing if best_validator(self.version) is None else 0
        return Remote(self.system, self.path, self.size, self.version, listing, self.compression)

    @property
    def identity(self) -> str:
        """Changes when the file does, and is the same in every job if such a change can be seen."""
        if self.remote is not None:
            return self.remote.identity
        status = self._status()
        return entry_name(
            os.path.realpath(self.path),
            self.size,
            status.st_ino,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )

    def prefetch(self, spans: Sequence[ByteRange]) -> None:
        if self.remote is not None:
            prefetch(self.remote, [span for span in spans if span.start < span.end])

    def raw(self, spans: Sequence[ByteRange] = (), peek: bool = False) -> Any:
        """The file as it is stored. Reading raises if it is no longer what it was."""
        beat()
        if self.remote is not None:
            return RemoteFile(self.remote, spans, peek)
        return io.BufferedReader(LocalFile(self))

    @contextmanager
    def open(self, peek: bool = False) -> Iterator[ByteStream]:
        """With `peek`, only its start is wanted, and it will be opened again."""
        with ExitStack() as stack:
            stream = stack.enter_context(self.raw(peek=peek))
            if self.compression is None:
                yield ByteStream(stream, self.size)
            elif not self.size:
                raise Damage(f"it is empty, which no {self.compression} file is")
            else:
                try:
                    stream = stack.enter_context(decompressed(stream, self.compression))
                except Exception as error:
                    note_read_error(error)
                    raise
                if self.remote is not None:
                    stream = UnpackedAgain(stream, self.compression, self._encoding)
                yield ByteStream(stream)

    def _encoding(self) -> str | None:
        """Its `Content-Encoding`, which a listing may not have shown."""
        listed = encoding_in(self.version)
        return encoding_in(stat(self.system, self.path).version) if listed is None else listed

    def read_ranges(self, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        if self.remote is not None:
            return read_ranges(self.remote, list(zip(starts, ends, strict=True)))
        with LocalFile(self) as local:
            return local.read_ranges(starts, ends)

    def check(self, status: os.stat_result | None = None) -> None:
        """Raises if this local file has changed since it was found."""
        check_unchanged(self.path, self.size, self.version, status or self._status())

    def _status(self) -> os.stat_result:
        return on_this_machine(os.stat, self.path, self.version)

    def descriptor(self) -> int:
        """Opens this local file, for the caller to close."""
        return on_this_machine(lambda path: os.open(path, os.O_RDONLY), self.path, self.version)

    def mapped(self) -> mmap.mmap:
        """Call `check_if_there` before each read: a page that has left the file kills the process."""
        with on_this_machine(io.FileIO, self.path, self.version) as stream:
            self.check(os.fstat(stream.fileno()))
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def check_if_there(self) -> None:
        """As `check`, for any file. What is open or mapped stays sound when its name is removed."""
        if self.system.is_local:
            with suppress(OSError):
                self.check(os.stat(self.path))


def fingerprint(sizes: Sequence[int]) -> str:
    """Stands for the files in a checkpoint. It leaves out their names, so that data can be moved."""
    return f"{len(sizes)} of {sum(sizes)} bytes #{zlib.crc32(repr(list(sizes)).encode()):08x}"


def count_and_bytes(fingerprint: str) -> str:
    """What a `fingerprint` tells, for people."""
    match fingerprint.split():
        case [count, "of", size, "bytes", _] if count.isdecimal() and size.isdecimal():
            return f"{int(count):,} file(s) of {int(size):,} bytes"
    return fingerprint


def are_worth_mapping(sizes: Sequence[int]) -> bool:
    """Random reads of more than fits in memory would fill the page tables, and read ahead in vain."""
    return sum(sizes) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Descriptor:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd).atexit = False


class LocalFile(io.RawIOBase):
    """Its descriptor may be closed between two reads, to leave some for others, and opened again."""

    def __init__(self, file: File) -> None:
        self._path, self._size, self._offset = file.path, file.size, 0
        descriptor = on_this_machine(lambda _: self._descriptor(), file.path, file.version)
        file.check(status := os.fstat(descriptor.fd))
        self._version = version_of(status)  # Which also holds on a machine that did not list it.

    def _descriptor(self) -> _Descriptor:
        return recent.descriptors.get(self, None, lambda: _Descriptor(self._path))

    def _checked(self, descriptor: _Descriptor) -> None:
        check_unchanged(self._path, self._size, self._version, os.fstat(descriptor.fd))

    def readinto(self, buffer: Any) -> int:
        descriptor = self._descriptor()
        count = os.preadv(descriptor.fd, [buffer], self._offset)
        self._checked(descriptor)
        self._offset += count
        return count

    def read_ranges(self, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        descriptor = self._descriptor()
        pieces = [
            os.pread(descriptor.fd, end - start, start)
            if end - start <= _MOST_IN_ONE_READ
            else self._long_range(start, end)
            for start, end in zip(starts, ends, strict=True)
        ]
        self._checked(descriptor)
        return pieces

    def _long_range(self, start: int, end: int) -> bytes:
        starts = range(start, end, _MOST_IN_ONE_READ)
        return b"".join(self.read_ranges(starts, [*starts[1:], end]))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = sought(offset, whence, self._offset, self._size)
        return self._offset

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        recent.descriptors.drop(self, None)
        super().close()
