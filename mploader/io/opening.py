"""`open_file`: files for users' own code and the libraries that it calls."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from mploader.errors import SourceError, transport_error
from mploader.functions.read_faults import collecting
from mploader.graph.failure import is_shortage
from mploader.io.damage import is_transient, source_error
from mploader.io.files import File, LocalFile
from mploader.io.globbing import entry_of
from mploader.io.local_versions import local_entry
from mploader.io.remote.file_system import FileSystem, Options
from mploader.io.remote.random_access import RandomAccessFile, first_bytes
from mploader.io.remote.retries import Changed
from mploader.io.remote.services import Entry
from mploader.terminal import printable

_NOT_THERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


class MissingFile(SourceError, FileNotFoundError):
    """As a row that names no file is bad data, `ignore_errors` skips this."""


def open_file(path: str | bytes | os.PathLike[Any], storage_options: Options = None) -> OpenFile:
    """Opens a local path or a URL as a seekable binary file, for any library that takes one.

    A remote file is fetched in ranges as you read it. Inside a function that a `Loader` runs, it
    uses that loader's `retries` and cache, and counts in its statistics.

    If a read still fails after its retries, the element fails, even if a library catches the error,
    and `ignore_errors` never skips it. Leaving a `with` block raises such an error too.

    Args:
        path: The path or URL of one file. Globs are not expanded, and nothing is decompressed.
        storage_options: For URLs: options for fsspec's file system, such as credentials or an
            endpoint.

    Raises:
        SourceError: If the file cannot be reached. If there is no such file, the error is also a
            `FileNotFoundError`, and `ignore_errors` skips it.

    Examples:
        >>> from pathlib import Path
        >>> from mploader import open_file
        >>> _ = Path("greeting.txt").write_text("hello, world")
        >>> with open_file("greeting.txt") as file:
        ...     _ = file.seek(7)
        ...     file.read()
        b'world'
    """
    return locate(path, storage_options).open()


class Located(NamedTuple):
    """A file as it was found, with those of its first bytes that came with the answer."""

    name: str
    file: File
    head: bytes = b""

    def open(self) -> OpenFile:
        remote = self.file.remote
        try:
            raw = LocalFile(self.file) if remote is None else RandomAccessFile(remote, self.head)
        except Exception as error:
            raise self.fault(error) from _shortage(error)
        return OpenFile(raw, self.name, self.file.size, self.fault)

    def fault(self, error: Exception) -> Exception:
        """For an error in reading it. Only one in an archive's member may be damage."""
        is_local = self.file.system.is_local
        if isinstance(error, (Changed, FileNotFoundError)) or (
            is_local and isinstance(error, SourceError)
        ):
            return transport_error(
                f"{self.name}: it has been changed or removed since it was opened, so old and new "
                "data could be mixed. Leave files alone during a run; open it again to read it as it is"
            )
        return _named(self.name, error, is_local)


def locate(path: str | bytes | os.PathLike[Any], options: Options = None) -> Located:
    url = os.fsdecode(path)
    name, head = printable(url), b""
    try:
        system, inner = _system_of(url, options)
        if system.is_local:
            status = os.stat(inner)
            entry = local_entry(status) if stat.S_ISREG(status.st_mode) else Entry(None, None, True)
        else:
            entry, head = first_bytes(system, inner) or (entry_of(system, inner), b"")
    except Exception as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in _NOT_THERE:
            raise MissingFile(f"{name}: there is no such file") from None
        raise _named(name, error, "://" not in url or url.startswith("file:")) from _shortage(error)
    if entry.is_folder:
        raise MissingFile(f"{name}: it is a folder, a pipe or a device, and not a file")
    return Located(name, File(system, inner, entry.size or 0, version=entry.version), head)


def _system_of(url: str, options: Options) -> tuple[FileSystem, str]:
    try:
        return FileSystem.of(url if "://" in url else os.path.expanduser(url), options)
    except SourceError as error:  # As for a library that is missing, which would lose every file.
        raise transport_error(str(error)) from None


def _named(name: str, error: Exception, is_local: bool) -> SourceError:
    """A disk that fails or refuses says as little about the data as a server that does."""
    if isinstance(error, SourceError):
        return error
    named = source_error(name, error)
    is_sound = is_local and isinstance(error, OSError) and not is_transient(error)
    return transport_error(str(named)) if is_sound else named


def _shortage(error: Exception) -> BaseException | None:
    """The only kind of cause that is kept. Others may show a URL's secrets."""
    return next((each for each in (error.__cause__, error) if each and is_shortage(each)), None)


class _Noting(io.RawIOBase):
    """Tells of each failed read, since its reader may not."""

    def __init__(self, raw: Any, size: int, fault: Callable[[Exception], Exception]) -> None:
        self.inner, self._size, self._fault = raw, size, fault
        self.first_fault: BaseException | None = None
        self.collector = collecting()

    def readinto(self, buffer: Any) -> int:
        # A library's own threads read for the call that has used the file last.
        self.collector = (own := collecting()) or self.collector
        if own is not None and own.noted:
            own.raise_outage_of(self)
        try:
            return int(self.inner.readinto(buffer))
        except BaseException as error:
            fault = self._fault(error) if isinstance(error, Exception) else error
            if fault is not error and isinstance(error, Exception):
                fault.__cause__ = _shortage(error)
        self.first_fault = self.first_fault or fault
        if self.collector is not None:
            self.collector.note(fault, self)
        raise fault

    def readall(self) -> bytes:
        content, count = bytearray(max(0, self._size - self.tell())), 0
        with memoryview(content) as view:
            while count < len(view) and (more := self.readinto(view[count:])):
                count += more
            return bytes(view[:count])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self.inner.seek(offset, whence))

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        self.inner.close()
        super().close()


class OpenFile(io.BufferedReader):
    """It has no `fileno`, since a library would read through that unchecked."""

    def __init__(
        self, raw: Any, name: str, size: int, fault: Callable[[Exception], Exception]
    ) -> None:
        self._noting, self._name = _Noting(raw, size, fault), name
        super().__init__(self._noting)

    @property
    def name(self) -> str:
        return self._name

    @property
    def mode(self) -> str:
        return "rb"

    def _expect(self, start: int, end: int) -> None:
        if isinstance(inner := self._noting.inner, RandomAccessFile):
            inner.expect(start, end)

    def __exit__(self, *exc_info: Any) -> None:
        self.close()
        fault, collector = self._noting.first_fault, self._noting.collector
        if fault and not isinstance(exc_info[1], KeyboardInterrupt):
            if collector is not None:  # From here on, no library is in the way.
                collector.forget(self._noting)
            raise fault


def expect(file: object, start: int, end: int) -> None:
    """Says that this range is about to be read, so that a remote file fetches it in one request."""
    if isinstance(file, OpenFile):
        file._expect(start, end)
