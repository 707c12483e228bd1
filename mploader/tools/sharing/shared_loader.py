"""One loader shared between processes: the server behind `Loader.share`, and `mploader.connect`.

A consumer asks for one element at a time, and none is sent ahead. So consumers that alternate see
the serial sequence, and one that dies takes nothing along but what it had been given.
"""

from __future__ import annotations

import hashlib
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import psutil

from mploader.errors import Error
from mploader.graph import Failure
from mploader.runtime.worker_program import Program, unsendable
from mploader.tools.sharing import sockets
from mploader_workers import system
from mploader_workers.serialization import pickling
from mploader_workers.transport.channel import Channel, Serialized
from mploader_workers.transport.link import Link

_CHECK_SECONDS = 0.25
_HOLD_BYTES = 512 << 20
_END = object()


class Peer:
    """One end of a connection between a shared loader and a consumer."""

    def __init__(self, sock: socket.socket) -> None:
        self._pid = system.peer_of(sock)[0]
        self._link = Link(sock)
        self._channel = Channel(self._link, Program.reduce, frozenset())
        self._inbox: deque[tuple[str, Serialized]] = deque()

    def close(self) -> None:
        self._channel.close()

    def send(self, verb: str, *value: Any) -> None:
        self._channel.send(verb, (lambda _: value[0]) if value else None)

    def _holds_too_much(self) -> bool:
        self._channel.leases.collect()
        return self._channel.leases.leased_bytes > _HOLD_BYTES

    def has_gone(self) -> bool:
        self._inbox += self._channel.receive(self._holds_too_much)
        return self._link.ended

    def _is_running(self) -> bool:
        """A process that the peer has forked may keep its socket open after it."""
        try:
            return not self._pid or psutil.Process(self._pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def receive(
        self, cancelled: Callable[[], bool] = lambda: False
    ) -> tuple[str, Serialized] | None:
        """Waits for a message. None if the peer has gone, or `cancelled()` comes true."""
        while not self._inbox:
            if self._link.ended or cancelled():
                return None
            if not (self._link.wait(_CHECK_SECONDS) or self._is_running()):
                return None
            self.has_gone()
        return self._inbox.popleft()


def socket_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a str that is not empty, not {name!r}")
    return "share-" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:24]


class Server:
    def __init__(self, name: str, start_epoch: Callable[[], Iterator[Any]]) -> None:
        self._start_epoch = start_epoch
        self._returned: list[Any] = []
        self._closed = False
        self._drawing, self._resetting = threading.Lock(), threading.Lock()
        with self._drawing, self._resetting:
            try:
                self._listener = sockets.Listener(socket_name(name), self._serve)
            except FileExistsError:
                raise Error(f"the name {name!r} is taken by another shared loader") from None
            try:
                self._elements = start_epoch()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._closed = True
        self._listener.close()

    def _serve(self, sock: socket.socket) -> None:
        with closing(Peer(sock)) as peer:
            while (request := peer.receive(lambda: self._closed)) and not self._closed:
                try:
                    if request[0] == "reset":
                        self._reset()
                        peer.send("done")
                    else:
                        self._give(peer)
                except Exception as error:
                    failure = Failure(error).portable(
                        partial(pickling.clone, reducer=Program.reduce)
                    )
                    peer.send("error", failure)

    def _reset(self) -> None:
        with self._resetting:
            self._returned = []
            self._elements = self._start_epoch()

    def _give(self, peer: Peer) -> None:
        with self._drawing:
            while True:
                with self._resetting:
                    elements, returned = self._elements, self._returned
                element = returned.pop() if returned else next(elements, _END)
                # A reset ends the old iterator, which is no end of the data.
                with self._resetting:
                    if elements is self._elements:
                        break
            if element is not _END and peer.has_gone():
                returned.append(element)
                return
        try:
            peer.send(*(("end",) if element is _END else ("element", element)))
        except Exception as error:
            raise unsendable(element, error, "by the shared loader").error from None


def connect(name: str) -> SharedIterator:
    """Connects to a loader that is shared by `Loader.share` or `mploader serve`.

    The loader must belong to the same user, on the same machine.

    Args:
        name: The name under which the loader is shared.

    Returns:
        An iterator over the loader's elements. Each element goes to only one of the consumers.

    Raises:
        Error: If no loader is shared under that name.

    Examples:
        >>> import mploader
        >>> with Loader(Dataset.range(4), workers=0) as loader:
        ...     loader.share("numbers")
        ...     one, other = mploader.connect("numbers"), mploader.connect("numbers")
        ...     print(next(one), next(other), next(one))
        0 1 2
    """
    return SharedIterator(name)


class SharedIterator:
    """The iterator that `connect` returns: one consumer of a shared loader.

    Pickling it, or using it after a fork, makes another consumer. A `with` block closes it.
    """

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
        """Starts the loader's next epoch for all consumers, so let the others finish first.

        Examples:
            >>> import mploader
            >>> with Loader(Dataset.range(3), workers=0) as loader:
            ...     loader.share("numbers")
            ...     numbers = mploader.connect("numbers")
            ...     print(*numbers)
            ...     numbers.reset()
            ...     print(*numbers)
            0 1 2
            0 1 2
        """
        self._ask("reset")

    def close(self) -> None:
        """Disconnects this consumer. Elements that it has taken stay valid, and the others go on.

        Examples:
            >>> import mploader
            >>> with Loader(Dataset.range(3), workers=0) as loader:
            ...     loader.share("numbers")
            ...     mploader.connect("numbers").close()
            ...     print(*mploader.connect("numbers"))
            0 1 2
        """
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
