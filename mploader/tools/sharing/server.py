"""Serving one iterator to other processes.

A consumer asks for one element at a time, and none is sent ahead. So consumers that take turns see
the serial sequence, and one that dies takes nothing along but what it had been given.
"""

import hashlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from mploader.errors import Error
from mploader.graph import Failure
from mploader.runtime.worker_program import Program, unsendable
from mploader.tools.sharing import sockets
from mploader.tools.sharing.peer import Peer
from mploader_workers.serialization import pickling

_END = object()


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
