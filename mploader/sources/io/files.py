"""Files, wherever fsspec can reach them."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mploader.errors import SourceError
from mploader.graph.heartbeat import beat
from mploader.sources.io.byte_stream import ByteStream
from mploader.sources.io.compression import decompressed
from mploader.sources.io.damage import Damage
from mploader.sources.io.local_file import LocalFile, check_size

Options = dict[str, Any] | None

_REMOTE_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileSystem:
    """How to make a file system. The object itself may hold connections, which no fork can use."""

    kind: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, url: str, options: Options) -> tuple[FileSystem, str]:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem, make_path_posix

        if "://" not in url:  # To fsspec, a "::" in a name would chain two URLs.
            return cls(LocalFileSystem, (), {}), make_path_posix(os.path.join(".", url))
        try:
            fs, path = fsspec.url_to_fs(url, **(options or {}))
        except (ImportError, ValueError) as error:
            package = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
            scheme = url.partition("://")[0]
            advice = f"; run `pip install {package[scheme]}`" if scheme in package else ""
            raise SourceError(f"cannot open {url}: {error}{advice}") from None
        return cls(type(fs), fs.storage_args, fs.storage_options), path

    @property
    def fs(self) -> Any:
        return self.kind(*self.args, **self.options)

    @property
    def is_local(self) -> bool:
        """A subclass may well change what it reads, so it does not count."""
        from fsspec.implementations.local import LocalFileSystem

        return self.kind is LocalFileSystem


@dataclass(frozen=True)
class File:
    system: FileSystem
    path: str
    size: int
    compression: str | None = None
    listing: int = 0
    """Tells apart the times at which a path was found, between which its content may differ."""

    def __str__(self) -> str:
        return (
            self.path if self.system.is_local else str(self.system.fs.unstrip_protocol(self.path))
        )

    @contextmanager
    def raw(self) -> Iterator[Any]:
        """The file as it is stored. Raises if its size is no longer what it was."""
        beat()
        if self.system.is_local:
            with io.BufferedReader(LocalFile(self.path, self.size)) as stream:
                yield stream
            return
        fs = self.system.fs  # That of an archive closes it when it is collected.
        with fs.open(self.path, "rb", block_size=_REMOTE_BLOCK_BYTES) as stream:
            check_size(self.size, stream.size)
            yield stream

    @contextmanager
    def open(self) -> Iterator[ByteStream]:
        with ExitStack() as stack:
            stream = stack.enter_context(self.raw())
            if self.compression is None:
                yield ByteStream(stream, self.size, strict=not self.system.is_local)
            elif not self.size:
                raise Damage(f"it is empty, which no {self.compression} file is")
            else:
                yield ByteStream(stack.enter_context(decompressed(stream, self.compression)))

    def read_ranges(self, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        if self.system.is_local:
            with LocalFile(self.path, self.size) as local:
                return local.read_ranges(starts, ends)
        with self.raw():
            paths = [self.path] * len(starts)
        pieces: list[Any] = self.system.fs.cat_ranges(paths, list(starts), list(ends))
        for piece, start, end in zip(pieces, starts, ends, strict=True):
            if isinstance(piece, Exception):
                raise piece
            if len(piece) != end - start:
                raise OSError(f"{len(piece):,} bytes came of a range of {end - start:,}")
        return pieces


def fingerprint(sizes: Sequence[int]) -> str:
    """Stands for the files in a checkpoint. It leaves out their names, so that data can be moved."""
    return f"{len(sizes)} of {sum(sizes)} bytes #{zlib.crc32(repr(list(sizes)).encode()):08x}"
