"""A local file that any number of readers can have open, and that notices when it changes."""

import io
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

from mploader.io import recent
from mploader.io.remote.downloads import sought


def check_size(expected: int, size: int) -> None:
    if size != expected:
        raise OSError(f"its size has changed from {expected:,} to {size:,} bytes")


def mapped(path: str, size: int) -> mmap.mmap:
    """Touching a page that is no longer in the file kills the process, so check its size first."""
    with open(path, "rb") as stream:
        check_size(size, os.fstat(stream.fileno()).st_size)
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def are_worth_mapping(sizes: Sequence[int]) -> bool:
    """Random reads of more than fits in memory would fill the page tables, and read ahead in vain."""
    return sum(sizes) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Descriptor:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd).atexit = False


class LocalFile(io.RawIOBase):
    """Its descriptor may be closed between two reads, to leave some for others, and opened again."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._offset = path, size, 0
        self._inode: int | None = None
        self._checked(self._descriptor())

    def _descriptor(self) -> _Descriptor:
        return recent.descriptors.get(self, None, self._open)

    def _open(self) -> _Descriptor:
        descriptor = _Descriptor(self._path)
        inode = os.fstat(descriptor.fd).st_ino
        if self._inode not in (None, inode):
            raise OSError("it was replaced by another file while it was being read")
        self._inode = inode
        return descriptor

    def _checked(self, descriptor: _Descriptor) -> None:
        check_size(self._size, os.fstat(descriptor.fd).st_size)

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
            for start, end in zip(starts, ends, strict=True)
        ]
        self._checked(descriptor)
        return pieces

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = sought(offset, whence, self._offset, self._size)
        return self._offset

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        recent.descriptors.drop(self, None)
        super().close()
