"""The system calls that Python lacks, and all that differs between Linux and macOS."""

import ctypes
import mmap
import os
import secrets
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LINUX = sys.platform.startswith("linux")
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1
_MADV_REMOVE = 9
_PR_SET_PDEATHSIG = 1
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _failed(call: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"{call}: {os.strerror(code)}")


def anonymous_memory(size: int) -> int:
    """A descriptor of zeroed shared memory that has no name and dies with its last holder."""
    if _LINUX:
        # Through libc, because many uv and conda builds of Python lack os.memfd_create.
        fd: int = _libc.memfd_create(b"mploader", _MFD_CLOEXEC)
        if fd < 0:
            raise _failed("memfd_create")
    else:
        import _posixshmem

        name = f"/mploader-{secrets.token_hex(8)}"
        fd = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        _posixshmem.shm_unlink(name)
    try:
        os.ftruncate(fd, size)  # macOS allows this only once, so memory never grows in place.
    except OSError:
        os.close(fd)
        raise
    return fd


def map_memory(fd: int, size: int, *, private: bool) -> int:
    """Maps a descriptor and returns the address. Unlike `mmap.mmap`, it keeps no descriptor."""
    # macOS cannot map shm_open memory privately.
    flags = mmap.MAP_PRIVATE if private and _LINUX else mmap.MAP_SHARED
    address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _MAP_FAILED:
        raise _failed("mmap")
    return address


unmap_memory = _libc.munmap


def discard_pages(address: int, size: int) -> None:
    """Gives the whole pages in a range of shared memory back to the system."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if _LINUX and start < stop:
        _libc.madvise(start, stop - start, _MADV_REMOVE)


def die_with_parent() -> None:
    """Has the kernel kill this process when the thread that forked it ends, where it can."""
    if _LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def keep_freed_memory() -> None:
    """Has glibc keep large freed blocks, whose pages would else fault in again each batch."""
    if _LINUX and hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The process id and user id at the other end of a local socket."""
    if _LINUX:
        pid, uid, _ = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return pid, uid
    user, group = ctypes.c_uint32(), ctypes.c_uint32()
    if _libc.getpeereid(sock.fileno(), ctypes.byref(user), ctypes.byref(group)):
        raise _failed("getpeereid")
    return sock.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID), user.value


class FileMapping(NamedTuple):
    start: int
    stop: int
    offset: int
    path: str
    writable: bool
    shared: bool


def file_mappings() -> list[FileMapping]:
    """The files in this process's memory, by address. Nothing, if the system does not tell.

    The path of one that was removed or replaced ends in " (deleted)", so no file has it.
    """
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines() if _LINUX else ():
        addresses, access, offset, _, _, *path = os.fsdecode(line).split(maxsplit=5)
        if path and path[0].startswith("/"):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            mappings.append(
                FileMapping(start, stop, int(offset, 16), path[0], "w" in access, "s" in access)
            )
    return mappings


def _cgroup_values(controller: str, name: str, *legacy: str) -> list[list[str]]:
    """The words of a limit, for this process's cgroup and each one above it.

    Version 2 has them in the file `name`. Version 1 has a tree for each controller, with `legacy`.
    """
    root, listing = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    groups = [[root / name], [root / controller / file for file in legacy]]
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        folder = Path(own.lstrip("/"))
        for level in (folder, *folder.parents):
            if not controllers:
                groups.append([root / level / name])
            elif controller in controllers.split(","):
                groups += [
                    [root / tree / level / file for file in legacy]
                    for tree in (controller, controllers)
                ]
    found = [group for group in groups if all(os.access(path, os.R_OK) for path in group)]
    return [[word for path in group for word in path.read_text().split()] for group in found]


def usable_cores(ranks: int = 1) -> float:
    """The cores that CPU affinity and container limits leave to this one of so many `ranks`."""
    own = shared = len(os.sched_getaffinity(0)) if _LINUX else os.cpu_count() or 1
    if _LINUX:
        # A launcher that has bound each rank to its own cores has already divided them.
        with suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    limits = _cgroup_values("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = [int(quota) / int(period) for quota, period in limits if quota.isdigit()]
    return min(float(own), min([shared, *quotas]) / ranks)


def seconds_queued(pid: int) -> float:
    """How long a process's first thread has been ready to run but had no core, where the system tells."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def memory_limit() -> int:
    """The bytes of memory that this process's machine or container has."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_values("memory", "memory.max", "memory.limit_in_bytes")
    return min([total, *(int(limit) for (limit,) in limits if limit.isdigit())])


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, where it tells."""
    lines = (
        Path("/proc/vmstat").read_text().splitlines() if os.access("/proc/vmstat", os.R_OK) else []
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
