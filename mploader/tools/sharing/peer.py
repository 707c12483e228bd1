"""One end of a connection between a shared loader and a consumer."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil

from mploader.runtime.worker_program import Program
from mploader_workers import system
from mploader_workers.transport.channel import Channel, Serialized
from mploader_workers.transport.link import Link

_CHECK_SECONDS = 0.25
_HOLD_BYTES = 512 << 20


class Peer:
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
