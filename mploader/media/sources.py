"""From the `source` that a user gives to a file that a decoder can read, and the errors of that."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mploader.functions.read_faults import RaisingReadFaults
from mploader.io.damage import Damage, source_error
from mploader.io.opening import OpenFile, expect, locate
from mploader.io.remote.downloads import sought
from mploader.io.remote.versions import best_validator
from mploader.terminal import printable

__all__ = ["Source", "decoding", "expect"]


class Source(NamedTuple):
    name: str
    """For errors. It shows no secrets."""
    size: int
    key: Hashable | None
    """Equal only while the content is, so that what is open may be kept under it. Else None."""
    open: Callable[[], BinaryIO]
    """A new file at its first byte. Closing it leaves a file of the user's open."""

    @classmethod
    def of(cls, source: Any) -> Source:
        if isinstance(source, Source):
            return source
        if isinstance(source, Mapping):
            return _of_dict(source)
        if isinstance(source, (bytes, bytearray, memoryview)) or (
            isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim == 1
        ):
            return _of_bytes(source, None)
        if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
            return _of_open_file(source)
        if isinstance(source, (str, os.PathLike)):
            return _of_path(source)
        raise TypeError(
            "a source must be bytes, a path, a URL, a file that is open in binary mode, or a dict "
            f'of "bytes" and "path"; got {type(source).__name__}'
        )


def _of_dict(source: Mapping[str, Any]) -> Source:
    """Beside bytes, Hugging Face keeps the name that the file once had."""
    if source.get("bytes") is not None:
        return _of_bytes(source["bytes"], source.get("path"))
    if source.get("path"):
        return _of_path(source["path"])
    raise TypeError(
        f'a source that is a dict must have a value for "bytes" or "path"; its keys are {list(source)}'
    )


def _of_bytes(content: Any, name: object) -> Source:
    data = content if type(content) is bytes else memoryview(content).tobytes()
    name = name or f"a source of {len(data):,} bytes"
    return Source(printable(name), len(data), None, partial(io.BytesIO, data))


def _of_path(path: str | os.PathLike[Any]) -> Source:
    found = locate(path)
    file = found.file
    # With its signature, since what is open goes on asking with the one that it was given.
    where = file.path if file.system.is_local else os.fsdecode(path)
    key = (where, file.size, file.version) if best_validator(file.version) else None
    return Source(found.name, file.size, key, found.open)


def _of_open_file(file: Any) -> Source:
    given = getattr(file, "name", None)
    name = printable(os.fsdecode(given) if isinstance(given, (str, bytes)) else "an open file")
    if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
        return _of_bytes(file.read(), name)
    file.seek(0, os.SEEK_END)
    size = file.tell()
    return Source(name, size, None, lambda: _Borrowed(file, name, size))


class _View(io.RawIOBase):
    """All of a user's file, wherever that stands."""

    def __init__(self, file: Any, size: int) -> None:
        self._file, self._size, self._offset = file, size, 0

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = sought(offset, whence, self._offset, self._size)
        return self._offset


class _Borrowed(OpenFile):
    """Its errors are those of the user's file, as they are."""

    def __init__(self, file: Any, name: str, size: int) -> None:
        super().__init__(_View(file, size), name, size, lambda error: error)
        self._expect = partial(expect, file)  # type: ignore[method-assign]


@contextmanager
def decoding(name: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turns `Damage` and a decoder's `errors` into a SourceError that names the file.

    A failed read is raised instead, whatever the decoder has made of it.
    """
    kinds: tuple[type[BaseException], ...] = (Damage, *errors)
    with RaisingReadFaults():
        try:
            yield
        except kinds as error:
            raise source_error(name, error) from error
