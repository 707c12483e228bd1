"""Telling, without reading it, whether a local file is still the one that was listed."""

import os
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from mploader.errors import SourceError, transport_error
from mploader.graph.measuring.heartbeat import beat
from mploader.io.remote.services import Entry
from mploader.terminal import printable

T = TypeVar("T")
_CLOCK_TICK_SECONDS = 0.01
_MACHINE = f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def settled(status: os.stat_result) -> os.stat_result:
    """A second edit within one tick of the file system's clock would leave the times as they are."""
    if 0 <= (age := time.time() - status.st_ctime) < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS - age)
    return status


def version_of(status: os.stat_result) -> str:
    return f"{_MACHINE} {status.st_mtime_ns:x} {status.st_ino:x} {status.st_ctime_ns:x}"


def local_entry(status: os.stat_result) -> Entry:
    return Entry(status.st_size, version_of(settled(status)))


def local_stamp(path: Any) -> tuple[Any, ...]:
    """For a content key. Copying a file may keep the time of modification, but not that of change."""
    beat()
    try:
        status = settled(os.stat(path))
    except (OSError, ValueError):
        return (os.fspath(path),)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_other_version(then: str, now: str) -> bool:
    """Each of a new inode and a new time of change is innocent alone.

    Some network file systems number their inodes anew, and `chmod` or a new link sets that time.
    """
    machine, modified, inode, changed = map(str.__ne__, then.split(), now.split())
    return not machine and (modified or (inode and changed))  # A node may have its own copy.


def check_unchanged(path: str, size: int | None, version: str | None, now: os.stat_result) -> None:
    """The error is one that nothing skips, since the file's elements are sound."""
    if size is not None and size != now.st_size:
        raise _changed(path, f"its size has changed from {size:,} to {now.st_size:,} bytes")
    if version and version != (found := version_of(now)) and _is_other_version(version, found):
        raise _changed(path, "it has been replaced, rewritten or touched")


def on_this_machine(reach: Callable[[str], T], path: str, version: str | None) -> T:
    """Calls `reach` on a listed file. To skip what one machine lacks would make data depend on workers."""
    try:
        return reach(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        if not version or version.startswith(_MACHINE):
            raise
        reason = error.strerror
    raise transport_error(
        printable(
            f"{path}: the machine that built the dataset has this file, but {os.uname().nodename} "
            f"cannot open it ({reason}). Put the files at the same paths on every machine, or in "
            "an object store"
        )
    )


def _changed(path: str, how: str) -> SourceError:
    return transport_error(
        printable(
            f"{path}: {how} since the dataset was built, so old and new data could be mixed. Leave "
            "files alone during a run. To read this one as it is now, build the dataset again"
        )
    )
