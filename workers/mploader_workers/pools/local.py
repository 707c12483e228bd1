"""A pool of worker processes on this machine."""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mploader_workers import system
from mploader_workers.processes.launch import Launcher, Template
from mploader_workers.processes.membership import grace_seconds
from mploader_workers.protocol import HEARTBEAT_BYTES, Died, Event, Replied, Started, Traced
from mploader_workers.serialization import pickling
from mploader_workers.transport.channel import Channel, Payload
from mploader_workers.transport.link import Link
from mploader_workers.transport.memory import Bytes, Mapping

_TEMPLATE_CHECK_SECONDS = 0.5


@dataclass
class _Handle:
    channel: Channel
    heartbeat: Bytes
    error: Any = None


class LocalPool:
    """Implements `Pool`."""

    turn_cost = 0.0002

    def __init__(self, launcher: Launcher, reducer: pickling.Reducer) -> None:
        self.hold_bytes = 0
        self._launcher = launcher
        self._reducer = reducer
        self._template: Template | None = None
        self._checked = 0.0
        self._workers: dict[int, _Handle] = {}
        self._by_fd: dict[int, int] = {}
        self._backlogged: set[int] = set()
        self._oom_kills = system.oom_kills()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._poller = select.poll()
        self._poller.register(self._wakeup_reader, select.POLLIN)

    def spawn(self, worker: int, index: int) -> None:
        if self._template is None:
            self._template = self._launcher.launch()
            self._poller.register(self._template.link, select.POLLIN)
        heartbeat, heartbeat_fd = Mapping.create(HEARTBEAT_BYTES)
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            os.close(heartbeat_fd)
            raise
        self._template.link.send(("spawn", worker, index), [theirs.detach(), heartbeat_fd])
        channel = Channel(Link(ours), self._reducer, self._launcher.known)
        self._workers[worker] = _Handle(channel, heartbeat.bytes())
        self._by_fd[ours.fileno()] = worker
        self._poller.register(ours, select.POLLIN)

    def advance(self, worker: int, task: int, opening: Payload | None) -> None:
        self._send(worker, ("advance" if opening is None else "open", task), opening)

    def cancel(self, worker: int, task: int) -> None:
        self._send(worker, ("cancel", task), None)

    def _send(self, worker: int, header: tuple[str, int], payload: Payload | None) -> None:
        channel = self._workers[worker].channel
        channel.send(header, payload)
        if channel.link.backlog:
            self._backlogged.add(worker)

    def kill(self, worker: int) -> None:
        if self._template is not None:
            self._template.link.send(("kill", worker))

    def retire(self, worker: int) -> None:
        if self._template is not None:
            self._send(worker, ("quit", 0), None)
            self._template.link.send(("retire", worker, grace_seconds()))

    def trace(self, worker: int) -> None:
        if self._template is not None:
            self._template.link.send(("trace", worker))

    def heartbeat(self, worker: int) -> bytes:
        return self._workers[worker].heartbeat.tobytes()

    def wake(self) -> None:
        with suppress(OSError):  # It has been woken already, or the pool is closed.
            self._wakeup_writer.send(b"!")

    def wait(self, seconds: float) -> list[Event]:
        if self._flush():
            seconds = min(seconds, 0.002)
        events: list[Event] = []
        template, news = self._template, False
        for fd, _ in self._poller.poll(seconds * 1000):
            if fd in self._by_fd:
                self._read_worker(self._by_fd[fd], events)
            elif fd == self._wakeup_reader.fileno():
                self._wakeup_reader.recv(4096)
            else:
                news = True
        if template is not None:
            self._read_template(template, news, events)
        return events

    def _flush(self) -> bool:
        """Sends what had to wait. Returns whether some of it still has to."""
        self._backlogged = {
            worker
            for worker in self._backlogged
            if worker in self._workers and self._workers[worker].channel.link.backlog
        }
        links = [self._workers[worker].channel.link for worker in self._backlogged]
        links += [self._template.link] if self._template else []
        for link in links:
            link.flush()
        return any(link.backlog for link in links)

    def _too_much_held(self) -> bool:
        every = [worker.channel.leases for worker in self._workers.values()]
        if sum(leases.leased_bytes for leases in every) <= self.hold_bytes:
            return False
        for leases in every:
            leases.collect()
        return sum(leases.leased_bytes for leases in every) > self.hold_bytes

    def _read_worker(self, number: int, events: list[Event]) -> None:
        worker = self._workers[number]
        link = worker.channel.link
        for (verb, *details), serialized in worker.channel.receive(self._too_much_held):
            if verb == "reply":
                task, *times = details
                events.append(Replied(number, task, serialized, *times))
            elif verb == "started":
                events.append(Started(number, details[0]))
            else:
                worker.error = details[0]
        if link.ended and link.fileno() in self._by_fd:
            # It is dying, or of no more use. The template will say how it ended.
            self._stop_listening(link)
            self.kill(number)

    def _stop_listening(self, link: Link) -> None:
        if self._by_fd.pop(link.fileno(), None) is not None:
            self._poller.unregister(link)

    def _read_template(self, template: Template, news: bool, events: list[Event]) -> None:
        for (verb, number, *details), _ in template.link.receive() if news else ():
            if verb == "traced":
                events.append(Traced(number, details[0]))
            elif number in self._workers:
                self._remove_dead(number, details[0], details[1], events)
        ended = template.link.ended
        if time.monotonic() > self._checked + _TEMPLATE_CHECK_SECONDS:
            self._checked = time.monotonic()
            ended = ended or template.has_ended()
        if ended:
            self._poller.unregister(template.link)
            self._template = None
            status = template.close(gently=False)
            for number in list(self._workers):
                self._remove_dead(number, status, "", events, was_idle=True)

    def _remove_dead(
        self, number: int, status: int, stack: str, events: list[Event], was_idle: bool = False
    ) -> None:
        self._read_worker(number, events)
        worker = self._workers.pop(number)
        self._stop_listening(worker.channel.link)
        worker.channel.close()
        starved = False
        if status == -signal.SIGKILL:
            before, self._oom_kills = self._oom_kills, system.oom_kills()
            starved = self._oom_kills > before
        heartbeat = bytes(HEARTBEAT_BYTES) if was_idle else worker.heartbeat.tobytes()
        events.append(Died(number, status, heartbeat, stack, worker.error, starved))

    def close(self) -> None:
        if self._template is not None:
            for number in self._workers if grace_seconds() else ():
                self.retire(number)
            self._template.close(gently=bool(self._workers))
        for worker in self._workers.values():
            worker.channel.close()
        self._template, self._workers = None, {}
        self._launcher.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
