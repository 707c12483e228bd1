"""Small messages and descriptors over a socket, without ever blocking in a send."""

import array
import errno
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("=II")
_MOST_DESCRIPTORS = 64
_FD_SPACE = socket.CMSG_SPACE(_MOST_DESCRIPTORS * 4)


class Link:
    """One end of a socket pair. `ended` becomes true when the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.ended = False
        self._sock = sock
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._inbox = bytearray()
        self._descriptors: list[int] = []

    def fileno(self) -> int:
        return self._sock.fileno()

    @property
    def backlog(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """Queues a message. The descriptors are the link's from here on, and it closes them."""
        body = pickle.dumps(message, 5)
        self._outbox.append((memoryview(_HEADER.pack(len(body), len(fds)) + body), fds))
        self.flush()

    def flush(self) -> None:
        """Sends as much as the socket will take."""
        while self._outbox:
            data, fds = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self._sock.sendmsg([data], rights, getattr(socket, "MSG_NOSIGNAL", 0))
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)  # Reading will find the end.
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                return  # Too many descriptors are on their way already.
            for fd in fds:
                os.close(fd)
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], ()))

    def receive(self) -> list[tuple[Any, list[int]]]:
        """The messages that have arrived, each with its descriptors, which the caller closes."""
        while not self.ended and self._read():
            pass
        messages = []
        inbox = self._inbox
        while len(inbox) >= _HEADER.size:
            size, count = _HEADER.unpack_from(inbox)
            end = _HEADER.size + size
            if len(inbox) < end:
                break
            messages.append((pickle.loads(inbox[_HEADER.size : end]), self._descriptors[:count]))
            del inbox[:end], self._descriptors[:count]
        return messages

    def _read(self) -> bool:
        """Returns whether to read on. It stops at descriptors, so that few are open at once."""
        try:
            data, extras, flags, _ = self._sock.recvmsg(1 << 16, _FD_SPACE)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extras, flags = b"", [], 0
        for _, _, payload in extras:
            for fd in array.array("i", payload[: len(payload) // 4 * 4]):
                os.set_inheritable(fd, False)
                self._descriptors.append(fd)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "too many open files to receive shared memory")
        self._inbox += data
        self.ended = not data
        return len(data) == 1 << 16

    def wait(self, seconds: float | None = None) -> bool:
        """Blocks until there is something to read, or room for the backlog. False if time ran out."""
        poller = select.poll()
        poller.register(self, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        ready = poller.poll(None if seconds is None else seconds * 1000)
        self.flush()
        return bool(ready)

    def close(self) -> None:
        for fd in [*self._descriptors, *(fd for _, fds in self._outbox for fd in fds)]:
            os.close(fd)
        self._descriptors = []
        self._outbox.clear()
        self._sock.close()
        self.ended = True
