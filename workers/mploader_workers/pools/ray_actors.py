"""A pool whose workers are Ray actors. Ray places them, carries their data and notices their end."""

import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from mploader_workers import system
from mploader_workers.pools.ray_connection import Connection
from mploader_workers.processes import worker
from mploader_workers.processes.launch import WORKER_ENVIRONMENT, hash_seed
from mploader_workers.protocol import (
    HEARTBEAT_BYTES,
    ClusterGone,
    Delayed,
    Died,
    Event,
    Job,
    Replied,
    Started,
    Traced,
)
from mploader_workers.serialization import pickling
from mploader_workers.serialization.job import pickle_job, unpickle_job
from mploader_workers.transport.channel import Payload, Serialized

_IN_BAND_BYTES = 1 << 14
_PLACEMENT_SECONDS = 15.0

_outlived: list[object] = []
"""References to a cluster that has been shut down. Ray ends the process if a thread drops one while
another is still inside `ray.shutdown()`."""


def _heartbeat_of(task: int) -> bytes:
    """A heartbeat that tells only the task, which stands in its first eight bytes."""
    return task.to_bytes(8, sys.byteorder).ljust(HEARTBEAT_BYTES, b"\0")


def _serialize(payload: Payload | None, reducer: pickling.Reducer, known: frozenset[str]) -> Any:
    """Large buffers become arrays, which Ray puts into its object store as they are."""
    if payload is None:
        return b"", []
    value, buffers = payload(np.empty), list[Any]()

    def in_band(buffer: Any) -> bool:
        if len(buffer.raw()) >= _IN_BAND_BYTES:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return len(buffer.raw()) < _IN_BAND_BYTES

    def attempt(wrap: pickling.Wrap) -> bytes:
        buffers.clear()
        return pickling.dumps(wrap(value), in_band, reducer, known)

    return pickling.at_any_depth(attempt), buffers


def _copied(body: bytes, buffers: list[Any]) -> Serialized:
    """Copies, since the object store is read-only and elements must be the user's own."""
    return Serialized(body, [buffer.copy() for buffer in buffers])


def _ask(method: Any) -> Any:
    """The future of a question that an actor answers beside its turn."""
    return method.options(concurrency_group="watch").remote().future()


class _Actor:
    """Turns run one after another. The "watch" group answers from another thread meanwhile."""

    def __init__(self) -> None:
        self._heartbeat = bytearray(HEARTBEAT_BYTES)
        self._thread = 0

    def start(self, buffers: list[Any], index: int, path: list[str]) -> Any:
        os.environ.update(WORKER_ENVIRONMENT)
        sys.path += [entry for entry in path if entry not in sys.path and os.path.isdir(entry)]
        system.keep_freed_memory()
        self._thread = threading.get_ident()
        try:
            self._job, self._known = worker.prepare(
                lambda: unpickle_job(buffers), index, self._heartbeat
            )
        except BaseException as error:
            return os.getpid(), worker.describe_failure(error)
        self._tasks = worker.Tasks(self._job)
        return os.getpid(), None

    def advance(self, task: int, body: bytes, buffers: list[Any]) -> Any:
        began, cpu, replies = time.perf_counter(), time.process_time(), []
        if body:
            self._tasks.expect(task, _copied(body, buffers))
        self._tasks.advance(
            task, lambda reply: replies.append(_serialize(reply, self._job.reduce, self._known))
        )
        return replies[0], time.perf_counter() - began, time.process_time() - cpu

    def cancel(self, task: int) -> None:
        self._tasks.cancel(task)

    def heartbeat(self) -> bytes:
        return bytes(self._heartbeat)

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(reversed(traceback.format_stack(frame))) if frame else ""


@dataclass
class _Handle:
    actor: Any
    spawned_at: float
    placed: Any
    pending: deque[tuple[int | None, Any]] = field(default_factory=deque)
    """Each turn's task and future. The first, with no task, is the start."""
    heartbeat: bytes = bytes(HEARTBEAT_BYTES)
    reading: Any = None
    reported: bool = False


class RayPool:
    """Implements `Pool`."""

    hold_bytes = 0
    turn_cost = 0.0015

    def __init__(self, job: Job) -> None:
        self._connection = Connection()
        pickled = pickle_job(job, job.reduce, local=False)
        with self._connection.held():
            self._job = ray.put([np.frombuffer(part, np.uint8) for part in pickled.buffers])
        self._reducer, self._known = job.reduce, pickled.known
        self._class = ray.remote(
            num_cpus=1,
            scheduling_strategy="SPREAD",
            concurrency_groups={"watch": 1},
            runtime_env={"env_vars": hash_seed()},
        )(_Actor)
        self._checked = 0.0
        self._workers: dict[int, _Handle] = {}
        self._news: queue.SimpleQueue[Event | None] = queue.SimpleQueue()

    def _expect(self, reference: Any) -> Any:
        future = reference.future()
        future.add_done_callback(lambda _: self.wake())
        return future

    def spawn(self, worker: int, index: int) -> None:
        with self._connection.held():
            actor = self._class.remote()
            placed = _ask(actor.heartbeat)
            handle = self._workers[worker] = _Handle(actor, time.monotonic(), placed)
            started = self._expect(actor.start.remote(self._job, index, sys.path))
            handle.pending.append((None, started))

    def advance(self, worker: int, task: int, opening: Payload | None) -> None:
        result = _serialize(opening, self._reducer, self._known)
        with self._connection.held():
            handle = self._workers[worker]
            handle.pending.append((task, self._expect(handle.actor.advance.remote(task, *result))))

    def cancel(self, worker: int, task: int) -> None:
        with suppress(ClusterGone), self._connection.held():  # Cleaning up calls this too.
            self._workers[worker].actor.cancel.remote(task)

    def kill(self, worker: int) -> None:
        if (handle := self._workers.get(worker)) is None:
            return  # Its `Died` is among the events being handled.
        failed: Future[Any] = Future()
        failed.set_exception(RuntimeError("stopped"))
        handle.pending.appendleft((handle.pending[0][0] if handle.pending else 0, failed))
        self.wake()

    retire = kill

    def trace(self, worker: int) -> None:
        with self._connection.held():
            future = _ask(self._workers[worker].actor.stack)

        def report() -> None:
            text = ""
            with suppress(Exception):  # Native code may hold the actor's GIL.
                text = future.result(timeout=1)
            self._news.put(Traced(worker, text))

        threading.Thread(target=report, daemon=True).start()

    def heartbeat(self, worker: int) -> bytes:
        """As it was when last asked for."""
        with self._connection.held():
            handle = self._workers[worker]
            if handle.reading is None or handle.reading.done():
                if handle.reading is not None and handle.reading.exception() is None:
                    handle.heartbeat = handle.reading.result()
                handle.reading = _ask(handle.actor.heartbeat)
        # The reading may be from an earlier turn, in which case only the task is known.
        task = (handle.pending[0][0] if handle.pending else 0) or 0
        return (
            handle.heartbeat
            if handle.heartbeat.startswith(_heartbeat_of(task)[:8])
            else _heartbeat_of(task)
        )

    def wake(self) -> None:
        self._news.put(None)

    def wait(self, seconds: float) -> list[Event]:
        news: list[Event | None] = []
        with suppress(queue.Empty):
            news.append(self._news.get(timeout=seconds))
            while True:
                news.append(self._news.get_nowait())
        events = [event for event in news if event is not None]
        with self._connection.held():
            for number, handle in list(self._workers.items()):
                while number in self._workers and handle.pending and handle.pending[0][1].done():
                    events.append(self._settle(number, handle))
            return events + self._without_room()

    def _without_room(self) -> list[Event]:
        """Reports each unplaced actor once. One that is merely slow to come up looks the same."""
        now = time.monotonic()
        waiting = {n: w for n, w in self._workers.items() if not (w.placed.done() or w.reported)}
        if not waiting or now < self._checked + 1:
            return []
        self._checked, cpus = now, ray.cluster_resources().get("CPU", 0)
        all_ours = sum(handle.placed.done() for handle in self._workers.values()) >= cpus
        taken = ray.available_resources().get("CPU", 0) < 1
        reason = f"each needs a CPU, and none of the Ray cluster's {cpus:g} is free; add nodes or use fewer"
        events: list[Event] = []
        for number, handle in waiting.items():
            if all_ours or (taken and now > handle.spawned_at + _PLACEMENT_SECONDS):
                handle.reported = True
                events.append(Delayed(number, reason))
        return events

    def _settle(self, number: int, handle: _Handle) -> Event:
        task, future = handle.pending.popleft()
        if (error := future.exception()) is not None:
            # A reply that was stored on a lost node is gone as well, so its worker must go too.
            ray.kill(self._workers.pop(number).actor)
            reason = f"was lost by Ray ({type(error).__name__})"
            return Died(
                number, -signal.SIGKILL, _heartbeat_of(task or 0), str(error), reason=reason
            )
        if task is not None:
            result, seconds, cpu_seconds = future.result()
            return Replied(
                number, task, _copied(*result), time.perf_counter() - seconds, seconds, cpu_seconds
            )
        pid, failure = future.result()
        if failure is None:
            return Started(number, pid)
        ray.kill(self._workers.pop(number).actor)
        return Died(number, 1, _heartbeat_of(0), error=failure)

    def close(self) -> None:
        try:
            with self._connection.held():
                for number in list(self._workers):
                    with suppress(Exception):
                        ray.kill(self._workers.pop(number).actor)
        except ClusterGone:
            _outlived.append((self._job, self._workers))
            self._workers = {}
