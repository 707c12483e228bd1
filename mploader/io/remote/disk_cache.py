"""A bounded folder of entries, which all processes of one user on a machine share.

An entry is a file: its content, and then the CRC-32C of that. It is written under another name and
renamed, so a kill leaves none half made. Its time of modification is that of its last use.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import google_crc32c

from mploader.graph.measuring.heartbeat import beat
from mploader.io.private_folder import private_folder
from mploader.io.recent import Recent
from mploader.terminal import printable

log = logging.getLogger("mploader")

_LAYOUT = 1
_CHECK_BYTES = 4
_LEFT_AFTER_EVICTION = 0.9
_LOCK_NAME_CHARACTERS = 3

_verified = Recent(lambda: 1 << 16)
"""The entries whose checksums this process has compared, so that it may read parts of them."""


def entry_name(*parts: object) -> str:
    return hashlib.sha256(ascii((_LAYOUT, *parts)).encode()).hexdigest()[:32]


class DiskCache:
    def __init__(self, folder: str, size: int | None) -> None:
        with suppress(OSError):  # The next line says what is wrong.
            os.makedirs(folder, exist_ok=True)
        self._root = private_folder(
            Path(folder, f"mploader-{os.getuid()}"), "choose another cache_dir"
        )
        self._size = size or (shutil.disk_usage(folder).free + self._stated_total()) // 2
        self._has_warned = False

    def _path(self, name: str) -> Path:
        return self._root / name[:2] / name

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """A part of an entry; or None if it is not there, not ours, or damaged."""
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                size, identity = status.st_size - _CHECK_BYTES, (name, status.st_ino)
                stop = size if stop is None else stop
                if status.st_uid != os.getuid() or not start <= stop <= size:
                    return None
                os.utime(file.fileno())
                if _verified.has(self, identity) and stop - start < size // 2:
                    return os.pread(file.fileno(), stop - start, start)
                content = file.read(size)
                if _check(content) != file.read(_CHECK_BYTES):
                    return None
        except OSError:
            return None
        _verified.get(self, identity, lambda: None)
        return content[start:stop]

    def put(self, name: str, content: bytes) -> bool:
        """Returns whether it is kept. The caller holds a lock that covers `name`."""
        path, size = self._path(name), len(content) + _CHECK_BYTES
        partial = path.with_suffix(".partial")
        if size > self._size // 2:
            return False
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with self._locked("total"):
                total = self._stated_total() + size
                if total > self._size:
                    total = self._evict(int(self._size * _LEFT_AFTER_EVICTION) - size) + size
                (self._root / "total").write_text(str(total))
                # It takes its room at once, so that another process's count includes it.
                file = open(partial, "wb", opener=_open_private)  # noqa: SIM115
                file.truncate(size)
            with file:
                file.write(content)
                file.write(_check(content))
            partial.rename(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        if not (self._has_warned or isinstance(error, FileNotFoundError)):
            self._has_warned = True
            log.warning(
                "The cache in %s keeps no more for now: %s", printable(self._root), error.strerror
            )

    def _stated_total(self) -> int:
        """Never less than the entries take."""
        try:
            return int((self._root / "total").read_text())
        except (OSError, ValueError):
            return sum(size for _, size, _ in self._entries())

    def _entries(self) -> Iterator[tuple[int, int, Path]]:
        for path in self._root.glob("??/*"):
            beat()
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, path

    def _evict(self, most: int) -> int:
        """Returns the size of what is left."""
        entries = sorted(self._entries())
        total = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if total <= most:
                break
            path.unlink(missing_ok=True)
            total -= size
        return total

    @contextmanager
    def making(self, kind: str, name: str) -> Iterator[None]:
        """Keeps others from making the same entries. A lock of one `kind` may be held around another's."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._locked(f"{kind}-{name[:_LOCK_NAME_CHARACTERS]}"))
            except OSError as error:
                self._warn(error)
            yield

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        import filelock

        lock = filelock.FileLock(self._root / "locks" / name, mode=0o600)
        while not lock.is_locked:
            beat()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.1, poll_interval=0.002)
        try:
            yield
        finally:
            lock.release()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _check(content: bytes) -> bytes:
    return int(google_crc32c.value(content)).to_bytes(_CHECK_BYTES, "little")
