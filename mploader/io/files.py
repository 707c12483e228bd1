"""Files, wherever fsspec can reach them."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mploader.graph.heartbeat import beat
from mploader.io.byte_stream import ByteStream
from mploader.io.compression import decompressed
from mploader.io.damage import Damage, note_read_error
from mploader.io.local_file import LocalFile
from mploader.io.remote.disk_cache import entry_name
from mploader.io.remote.downloads import ByteRange, RemoteFile, prefetch, read_ranges
from mploader.io.remote.fetching import Remote
from mploader.io.remote.file_system import FileSystem
from mploader.terminal import without_secrets


@dataclass(frozen=True)
class File:
    system: FileSystem
    path: str
    size: int
    compression: str | None = None
    listing: int = 0
    """Tells apart the times at which a path was found, between which its content may differ."""

    version: str | None = None

    def __str__(self) -> str:
        return self.path if self.system.is_local else without_secrets(self.system.url_of(self.path))

    @property
    def remote(self) -> Remote | None:
        if self.system.is_local:
            return None
        listing = self.listing if self.version is None else 0
        return Remote(self.system, self.path, self.size, self.version, listing)

    @property
    def identity(self) -> str:
        """Changes when the file does, and is the same in every job if such a change can be seen."""
        if self.remote is not None:
            return self.remote.identity
        status = os.stat(self.path)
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
        return io.BufferedReader(LocalFile(self.path, self.size))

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
                yield ByteStream(stream)

    def read_ranges(self, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        if self.remote is not None:
            return read_ranges(self.remote, list(zip(starts, ends, strict=True)))
        with LocalFile(self.path, self.size) as local:
            return local.read_ranges(starts, ends)


def fingerprint(sizes: Sequence[int]) -> str:
    """Stands for the files in a checkpoint. It leaves out their names, so that data can be moved."""
    return f"{len(sizes)} of {sum(sizes)} bytes #{zlib.crc32(repr(list(sizes)).encode()):08x}"
