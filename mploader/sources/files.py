"""Files, wherever fsspec can reach them, and the bytes in them."""

from __future__ import annotations

import glob
import importlib
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from mploader.core.errors import SourceError

Options = dict[str, Any] | None

_REMOTE_BLOCK_BYTES = 1 << 20
_MOST_AT_ONCE = 1 << 22
_EXTRA_SUFFIXES = {".tgz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_CODEC_PACKAGES = {"zstd": "backports.zstd", "lz4": "lz4", "snappy": "python-snappy"}
_SIGNATURES = {
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
}
_SIGNATURES |= {b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)}


class Damage(Exception):
    """Something is wrong with a record. Whoever knows its file and number makes the SourceError."""


def require(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SourceError(f"{purpose} needs {package}; run `pip install {package}`") from None


@dataclass(frozen=True)
class Store:
    """How to make a file system. The object itself may hold connections, which no fork can use."""

    kind: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, url: str, options: Options) -> tuple[Store, str]:
        import fsspec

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
        return bool(self.kind.__name__ == "LocalFileSystem")


@dataclass(frozen=True)
class File:
    store: Store
    path: str
    size: int
    compression: str | None = None

    def __str__(self) -> str:
        return self.path if self.store.is_local else str(self.store.fs.unstrip_protocol(self.path))

    @contextmanager
    def raw(self) -> Iterator[Any]:
        """The file as it is stored. Raises if its size is no longer what it was."""
        with self.store.fs.open(self.path, "rb", block_size=_REMOTE_BLOCK_BYTES) as stream:
            if stream.size != self.size:
                raise OSError(f"its size has changed from {self.size:,} to {stream.size:,} bytes")
            yield stream

    @contextmanager
    def open(self) -> Iterator[Bytes]:
        from fsspec.compression import compr

        with ExitStack() as stack:
            stream = stack.enter_context(self.raw())
            if self.compression is None:
                yield Bytes(stream, self.size)
            elif not self.size:
                raise Damage(f"it is empty, which no {self.compression} file is")
            else:
                yield Bytes(stack.enter_context(compr[self.compression](stream, mode="rb")))

    def read_ranges(self, starts: Sequence[int], ends: Sequence[int]) -> list[bytes]:
        with self.raw() as stream:
            if self.store.is_local:
                fd = stream.fileno()
                return [
                    os.pread(fd, end - start, start)
                    for start, end in zip(starts, ends, strict=True)
                ]
        paths = [self.path] * len(starts)
        parts: list[Any] = self.store.fs.cat_ranges(paths, list(starts), list(ends))
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return parts


class Bytes:
    """A stream that gives all the bytes before an error, and only then raises it.

    It can seek if its `size` is known.
    """

    def __init__(self, stream: Any, size: int | None = None) -> None:
        self.size = size
        self.offset = 0
        self._stream = stream
        self._read = stream.read if size is not None else getattr(stream, "read1", stream.read)
        self._error: Exception | None = None

    def read(self, count: int) -> bytes:
        """Fewer than `count` bytes only at the end, or just before an error."""
        parts: list[bytes] = []
        try:
            while count and self._error is None and (part := self._read(min(count, _MOST_AT_ONCE))):
                parts.append(part)
                count -= len(part)
                self.offset += len(part)
        except Exception as error:
            self._error = error
        if self._error is not None and count and not parts:
            raise self._error
        return b"".join(parts)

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

    def seek(self, offset: int) -> None:
        if offset != self.offset:
            self.offset = self._stream.seek(offset)


def compression_hint(head: bytes) -> str:
    """Advice, if these first bytes of a file that was read as it is are a compressor's."""
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return f'it looks {name}-compressed, so pass compression="{name}"'
    return ""


def compression_of(path: str, compression: str | None) -> str | None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if compression == "infer":
        compression = _EXTRA_SUFFIXES.get(os.path.splitext(path)[1].lower()) or infer_compression(
            path
        )
    name = compression.lower() if compression else None
    if name in _CODEC_PACKAGES and name not in compr:
        raise SourceError(
            f"{path} needs a {name} library; run `pip install {_CODEC_PACKAGES[name]}`"
        )
    if name not in compr:
        raise ValueError(
            f'compression must be "infer" or one of {list(compr)}, not {compression!r}'
        )
    return name


def patterns_of(given: Any) -> list[str]:
    single = isinstance(given, (str, bytes, os.PathLike))
    patterns = [os.fsdecode(pattern) for pattern in ([given] if single else given)]
    if not patterns:
        raise SourceError("the list of files is empty")
    return patterns


def match(pattern: str, options: Options, kind: str = "file") -> list[str]:
    """The sorted paths or URLs of one `kind`. As in a shell, `*` passes over hidden names."""
    if "://" not in pattern:
        pattern = os.path.expanduser(pattern)
        paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        found = {path for path in paths if os.path.isdir(path) == (kind == "directory")}
    else:
        store, path = Store.of(pattern, options)
        with reaching(pattern):
            store.fs.invalidate_cache()
            entries = store.fs.glob(path, detail=True)
        hidden = path.count("/.")
        paths = [
            p for p, info in entries.items() if info["type"] == kind and p.count("/.") <= hidden
        ]
        found = (
            set(map(store.fs.unstrip_protocol, paths))
            if glob.has_magic(path)
            else {pattern for _ in paths}
        )
    if not found:
        folder = kind == "file" and os.path.isdir(pattern)
        advice = f"; it is a folder, so try {os.path.join(pattern, '*')}" if folder else ""
        raise SourceError(f"no {kind} matches {pattern}{advice}")
    return sorted(found)


def find(patterns: Any, options: Options, compression: str | None) -> tuple[File, ...]:
    """The files of each pattern in turn."""
    files = []
    for url in (url for pattern in patterns_of(patterns) for url in match(pattern, options)):
        store, path = Store.of(url, options)
        with reaching(url):
            size = store.fs.size(path)
        files.append(File(store, path, size, compression_of(path, compression)))
    return tuple(files)


@contextmanager
def reaching(place: object) -> Iterator[None]:
    """Turns whatever goes wrong inside into a SourceError that names the place."""
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        raise source_error(place, error) from error


def source_error(place: object, error: BaseException) -> SourceError:
    text = str(error) if isinstance(error, Damage) else f"{type(error).__name__}: {error}"
    if isinstance(error, EOFError):
        text = f"the file is cut off ({error})"
    return SourceError(f"{place}: {text}")


def fingerprint(sizes: Sequence[int]) -> str:
    """Stands for the files in a checkpoint. It leaves out their names, so that data can be moved."""
    return f"{len(sizes)} of {sum(sizes)} bytes #{zlib.crc32(repr(list(sizes)).encode()):08x}"
