"""A pool whose workers are Ray actors. Ray places them, carries their data and notices their end."""

from __future__ import annotations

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

from mploader_workers import pickling, system, worker
from mploader_workers.channel import Parcel, Payload
from mploader_workers.launch import WORKER_ENVIRONMENT
from mploader_workers.protocol import (
    BOARD_BYTES,
    Delayed,
    Died,
    Event,
    Job,
    Replied,
    Started,
    Traced,
    board_of,
)
from mploader_workers.shipment import pickle_job, unpickle_job

_IN_BAND_BYTES = 1 << 14
_PLACEMENT_SECONDS = 15.0


def connect() -> float:
    """Joins the user's cluster, without ever starting one, and returns its number of CPUs."""
    if not ray.is_initialized():
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
    return float(ray.cluster_resources().get("CPU", 0))


def _pack(payload: Payload | None, reducer: pickling.Reducer, known: frozenset[str]) -> Any:
    """Large buffers become arrays, which Ray puts into its object store as they are."""
    buffers = []

    def in_band(buffer: Any) -> bool:
        if len(buffer.raw()) >= _IN_BAND_BYTES:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return len(buffer.raw()) < _IN_BAND_BYTES

    body = b"" if payload is None else pickling.dumps(payload(np.empty), in_band, reducer, known)
    return body, buffers


def _unpack(body: bytes, buffers: list[Any]) -> Parcel:
    """Copies, since the object store is read-only and elements must be the user's own."""
    return Parcel(body, [buffer.copy() for buffer in buffers])


class _Actor:
    """Orders run one after another. The "watch" group answers from another thread meanwhile."""

    def __init__(self) -> None:
        self._board = bytearray(BOARD_BYTES)
        self._thread = 0

    def start(self, parts: list[Any], index: int, path: list[str]) -> Any:
        os.environ.update(WORKER_ENVIRONMENT)
        sys.path += [entry for entry in path if entry not in sys.path and os.path.isdir(entry)]
        system.keep_freed_memory()
        self._thread = threading.get_ident()
        try:
            self._job, self._known = worker.prepare(lambda: unpickle_job(parts), index, self._board)
        except BaseException as error:
            return os.getpid(), worker.describe_failure(error)
        self._tasks = worker.Tasks(self._job)
        return os.getpid(), None

    def advance(self, task: int, body: bytes, buffers: list[Any]) -> Any:
        began, cpu, replies = time.perf_counter(), time.process_time(), []
        if body:
            self._tasks.expect(task, _unpack(body, buffers))
        self._tasks.advance(
            task, lambda reply: replies.append(_pack(reply, self._job.reduce, self._known))
        )
        return replies[0], time.perf_counter() - began, time.process_time() - cpu

    def cancel(self, task: int) -> None:
        self._tasks.cancel(task)

    def board(self) -> bytes:
        return bytes(self._board)

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread)
        return "".join(reversed(traceback.format_stack(frame))) if frame else ""


@dataclass
class _Worker:
    actor: Any
    spawned_at: float
    placed: Any
    pending: deque[tuple[int | None, Any]] = field(default_factory=deque)
    """Each order's task and future. The first, with no task, is the start."""
    board: bytes = bytes(BOARD_BYTES)
    reading: Any = None
    reported: bool = False


class RayPool:
    """Implements `Pool`."""

    hold_bytes = 0
    turn_cost = 0.0015

    def __init__(self, job: Job) -> None:
        pickled = pickle_job(job, job.reduce, by_path=False)
        self._parts = ray.put([np.frombuffer(part, np.uint8) for part in pickled.parts])
        self._reducer, self._known = job.reduce, pickled.known
        self._class = ray.remote(
            num_cpus=1, scheduling_strategy="SPREAD", concurrency_groups={"watch": 1}
        )(_Actor)
        self._checked = 0.0
        self._workers: dict[int, _Worker] = {}
        self._news: queue.SimpleQueue[Event | None] = queue.SimpleQueue()

    def _expect(self, reference: Any) -> Any:
        future = reference.future()
        future.add_done_callback(lambda _: self.wake())
        return future

    def spawn(self, worker: int, index: int) -> None:
        if not ray.is_initialized():
            raise ConnectionError("Ray was shut down while a loader was using it")
        actor = self._class.remote()
        placed = actor.board.options(concurrency_group="watch").remote().future()
        record = self._workers[worker] = _Worker(actor, time.monotonic(), placed)
        record.pending.append(
            (None, self._expect(actor.start.remote(self._parts, index, sys.path)))
        )

    def order(self, worker: int, task: int, opening: Payload | None) -> None:
        record, packed = self._workers[worker], _pack(opening, self._reducer, self._known)
        record.pending.append((task, self._expect(record.actor.advance.remote(task, *packed))))

    def cancel(self, worker: int, task: int) -> None:
        self._workers[worker].actor.cancel.remote(task)

    def kill(self, worker: int) -> None:
        if (record := self._workers.get(worker)) is None:
            return  # Its `Died` is among the events being handled.
        failed: Future[Any] = Future()
        failed.set_exception(RuntimeError("stopped"))
        record.pending.appendleft((record.pending[0][0] if record.pending else 0, failed))
        self.wake()

    def trace(self, worker: int) -> None:
        future = (
            self._workers[worker].actor.stack.options(concurrency_group="watch").remote().future()
        )

        def report() -> None:
            text = ""
            with suppress(Exception):  # Native code may hold the actor's GIL.
                text = future.result(timeout=1)
            self._news.put(Traced(worker, text))

        threading.Thread(target=report, daemon=True).start()

    def board(self, worker: int) -> bytes:
        """As it was when last asked for."""
        record = self._workers[worker]
        if record.reading is None or record.reading.done():
            if record.reading is not None and record.reading.exception() is None:
                record.board = record.reading.result()
            record.reading = record.actor.board.options(concurrency_group="watch").remote().future()
        # The reading may be from an earlier order, in which case only the task is known.
        task = (record.pending[0][0] if record.pending else 0) or 0
        return record.board if record.board.startswith(board_of(task)[:8]) else board_of(task)

    def wake(self) -> None:
        self._news.put(None)

    def wait(self, seconds: float) -> list[Event]:
        news: list[Event | None] = []
        with suppress(queue.Empty):
            news.append(self._news.get(timeout=seconds))
            while True:
                news.append(self._news.get_nowait())
        events = [event for event in news if event is not None]
        for number, record in list(self._workers.items()):
            while number in self._workers and record.pending and record.pending[0][1].done():
                events.append(self._settle(number, record))
        return events + self._without_room()

    def _without_room(self) -> list[Event]:
        """Reports each unplaced actor once. One that is merely slow to come up looks the same."""
        now = time.monotonic()
        waiting = {n: w for n, w in self._workers.items() if not (w.placed.done() or w.reported)}
        if not waiting or now < self._checked + 1:
            return []
        self._checked, cpus = now, ray.cluster_resources().get("CPU", 0)
        all_ours = sum(record.placed.done() for record in self._workers.values()) >= cpus
        taken = ray.available_resources().get("CPU", 0) < 1
        reason = f"each needs a CPU, and none of the Ray cluster's {cpus:g} is free; add nodes or use fewer"
        events: list[Event] = []
        for number, record in waiting.items():
            if all_ours or (taken and now > record.spawned_at + _PLACEMENT_SECONDS):
                record.reported = True
                events.append(Delayed(number, reason))
        return events

    def _settle(self, number: int, record: _Worker) -> Event:
        task, future = record.pending.popleft()
        if (error := future.exception()) is not None:
            # A reply that was stored on a lost node is gone as well, so its worker must go too.
            ray.kill(self._workers.pop(number).actor)
            reason = f"was lost by Ray ({type(error).__name__})"
            return Died(number, -signal.SIGKILL, board_of(task or 0), str(error), reason=reason)
        if task is not None:
            packed, seconds, cpu_seconds = future.result()
            return Replied(
                number, task, _unpack(*packed), time.perf_counter() - seconds, seconds, cpu_seconds
            )
        pid, failure = future.result()
        if failure is None:
            return Started(number, pid)
        ray.kill(self._workers.pop(number).actor)
        return Died(number, 1, board_of(0), error=failure)

    def close(self) -> None:
        # After ray.shutdown(), ray.kill would start a new cluster.
        for record in self._workers.values() if ray.is_initialized() else ():
            with suppress(Exception):
                ray.kill(record.actor)
        self._workers = {}
