"""`mploader.connect`."""

from __future__ import annotations

import os
import threading
from typing import Any

from mploader.errors import Error
from mploader.tools.sharing import sockets
from mploader.tools.sharing.peer import Peer
from mploader.tools.sharing.server import socket_name
from mploader_workers.transport.channel import Serialized


def connect(name: str) -> SharedIterator:
    """The iterator that this user is sharing under `name`, with `Loader.share` or `mploader serve`."""
    return SharedIterator(name)


class SharedIterator:
    """Each element goes to one of its consumers. Pickling or forking it makes another consumer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._peer: Peer | None = None
        self._connect()

    def _connect(self) -> None:
        sock = sockets.connect(socket_name(self._name))
        if sock is None:
            raise Error(
                f"no loader of yours is shared as {self._name!r}; "
                "start one with loader.share(name) or `mploader serve`"
            )
        self._peer, self._pid, self._lock = Peer(sock), os.getpid(), threading.Lock()
        self._asked: str | None = None

    def _ask(self, verb: str) -> tuple[str, Serialized]:
        if self._peer is not None and self._pid != os.getpid():
            self._connect()
        with self._lock:
            while True:
                if self._peer is None:
                    raise Error(f"this connection to {self._name!r} is closed")
                # After Ctrl-C, the answer to the last request is still on its way.
                if self._asked is None:
                    self._asked = verb
                    self._peer.send(verb)
                answer = self._peer.receive()
                if answer is None:
                    raise Error(
                        f"the loader shared as {self._name!r} has been closed, or its process has died"
                    )
                asked, self._asked = self._asked, None
                if answer[0] == "error":
                    raise answer[1].open().exception()
                if asked == verb:
                    return answer

    def __iter__(self) -> SharedIterator:
        return self

    def __next__(self) -> Any:
        verb, serialized = self._ask("next")
        if verb == "end":
            raise StopIteration
        return serialized.open()

    def reset(self) -> None:
        """Starts the loader's next epoch, for all consumers."""
        self._ask("reset")

    def close(self) -> None:
        """Elements that were delivered stay valid."""
        peer, self._peer = self._peer, None
        if peer is not None and self._pid == os.getpid():
            peer.close()

    __del__ = close

    def __enter__(self) -> SharedIterator:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self._name,)
