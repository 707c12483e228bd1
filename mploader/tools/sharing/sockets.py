"""Local sockets in a folder that only this user can enter."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mploader.io.private_folder import private_folder
from mploader_workers import system


def folder() -> Path:
    """Not under TMPDIR or XDG_RUNTIME_DIR, which differ between a job and its user's shell."""
    path = Path(os.environ.get("MPLOADER_RUNTIME_DIR") or f"/tmp/mploader-{os.getuid()}")
    return private_folder(path, "set MPLOADER_RUNTIME_DIR")


@contextmanager
def _locked() -> Iterator[None]:
    """A socket looks stale between `bind` and `listen`, so nobody may tidy up at that moment."""
    fd = os.open(folder(), os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
        os.close(fd)


def _dial(path: Path) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(5)
    try:
        sock.connect(str(path))
    except OSError as error:
        sock.close()
        if not isinstance(error, (ConnectionRefusedError, FileNotFoundError)):
            raise
        path.unlink(missing_ok=True)
        return None
    return sock


def connect(name: str) -> socket.socket | None:
    """None if nobody listens there. A socket that a dead process has left is removed."""
    with _locked():
        return _dial(folder() / name)


def live_names(pattern: str) -> list[str]:
    names = []
    for path in sorted(folder().glob(pattern)):
        with suppress(OSError):
            if (sock := connect(path.name)) is not None:
                sock.close()
                names.append(path.name)
    return names


class Listener:
    """Calls `serve` in a thread of its own for each connection by this user."""

    def __init__(self, name: str, serve: Callable[[socket.socket], None]) -> None:
        self._path = folder() / name
        self._serve = serve
        with _locked():
            if (rival := _dial(self._path)) is not None:
                rival.close()
                raise FileExistsError(name)
            self._sock = socket.create_server(str(self._path), family=socket.AF_UNIX)
        _listeners.add(self)
        threading.Thread(target=self._accept, name="mploader listener", daemon=True).start()

    def _accept(self) -> None:
        with self._sock:
            while self in _listeners:
                try:
                    sock, _ = self._sock.accept()
                except OSError:
                    time.sleep(0.1)  # Out of descriptors, for now.
                    continue
                if self in _listeners and system.peer_of(sock)[1] == os.getuid():
                    threading.Thread(target=self._serve, args=[sock], daemon=True).start()
                else:
                    sock.close()

    def close(self) -> None:
        if self in _listeners:
            _listeners.discard(self)
            with suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
                waker.setblocking(False)
                waker.connect(str(self._path))
            self._path.unlink(missing_ok=True)


_listeners: set[Listener] = set()


def _drop_in_child() -> None:
    """A child that kept the socket would make a dead parent look alive."""
    while _listeners:
        _listeners.pop()._sock.close()


os.register_at_fork(after_in_child=_drop_in_child)
