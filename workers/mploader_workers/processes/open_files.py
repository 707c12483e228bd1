"""Giving a forked worker its own offset in each file that its parent had open for reading.

After a fork, all processes share one offset, so a seek in one would move the next read of another.
"""

import fcntl
import os
import stat
from contextlib import suppress
from typing import NamedTuple

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    fd: int
    status: os.stat_result
    offset: int


def open_files() -> list[OpenFile]:
    """A file that is also written stays shared, so that writers do not overwrite."""
    found = []
    for fd in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with suppress(OSError):  # It was that of the listing, or another thread has closed it.
            is_read = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read and stat.S_ISREG((status := os.fstat(fd)).st_mode):
                found.append(OpenFile(fd, status, os.lseek(fd, 0, os.SEEK_CUR)))
    return found


def open_again(files: list[OpenFile]) -> None:
    for fd, status, offset in files:
        with suppress(OSError):  # It is closed by now, or we may no longer open its file.
            if os.path.samestat(status, os.fstat(fd)):
                own = os.open(
                    f"{_DESCRIPTORS}/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW
                )
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
