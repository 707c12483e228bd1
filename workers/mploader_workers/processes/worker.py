"""The life of a worker: hold suspended cursors, and advance one whenever told to."""

import gc
import os
import random
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mploader_workers.protocol import Job, OpenTask
from mploader_workers.serialization import pickling
from mploader_workers.transport.channel import Channel, Payload, Serialized
from mploader_workers.transport.link import Link

Load = Callable[[], tuple[Job, frozenset[str]]]
"""Gives the job, and the tokens of the classes that came with it."""


class Tasks:
    """The open cursors of one worker, whatever carries its turns."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cursors: dict[int, OpenTask] = {}
        self._openings: dict[int, Serialized] = {}

    def expect(self, task: int, opening: Serialized) -> None:
        self._openings[task] = opening

    def cancel(self, task: int) -> None:
        self._openings.pop(task, None)
        if (cursor := self._cursors.pop(task, None)) is not None:
            cursor.close()

    def advance(self, task: int, send: Callable[[Payload | None], None]) -> None:
        if task in self._openings:
            self._cursors[task] = self._job.open(task, self._openings.pop(task))
        cursor = self._cursors.get(task)
        if cursor is None:
            send(None)
        elif cursor.advance(send, partial(pickling.clone, reducer=self._job.reduce)):
            self.cancel(task)


def prepare(load: Load, index: int, heartbeat: Any) -> tuple[Job, frozenset[str]]:
    """Sets up a new worker process."""
    job, known = load()
    # A forked process starts with its parent's generators, and would repeat its siblings' draws.
    random.seed()
    np.random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.default_generator.seed()
    if hasattr(tokenizers := sys.modules.get("tokenizers"), "set_max_threads"):
        tokenizers.set_max_threads(1)  # type: ignore[union-attr]  # From 1.0 on it heeds no variable.
    job.start(index, heartbeat)
    gc.freeze()
    return job, known


def describe_failure(error: BaseException) -> tuple[Serialized | None, str]:
    """Why a worker could not start, as `Died.error` has it."""
    text = "".join(traceback.format_exception(error))
    try:
        body = pickling.dumps(error, lambda _: True, lambda _: NotImplemented, frozenset())
    except Exception:
        return None, text
    return Serialized(body, []), text


def serve(link: Link, load: Load, index: int, heartbeat: Any) -> None:
    """Runs turns until the other end goes away."""
    try:
        job, known = prepare(load, index, heartbeat)
    except BaseException as error:
        channel = Channel(link, lambda _: NotImplemented, frozenset())
        channel.send(("failed", describe_failure(error)))
    else:
        channel = Channel(link, job.reduce, known)
        channel.send(("started", os.getpid()))
        _serve_turns(channel, Tasks(job))
    while link.backlog:
        link.wait()


def _serve_turns(channel: Channel, tasks: Tasks) -> None:
    link = channel.link
    turns: deque[int] = deque()
    while not link.ended:
        if link.backlog or not turns:
            link.wait()
        for (verb, task), serialized in channel.receive():
            if verb == "quit":
                return
            if verb == "cancel":
                tasks.cancel(task)
                continue
            if verb == "open":
                tasks.expect(task, serialized)
            turns.append(task)
        serialized = Serialized(b"", [])  # Let go of the last one's leases.
        if turns and not link.backlog:
            _advance(channel, tasks, turns.popleft())


def _advance(channel: Channel, tasks: Tasks, task: int) -> None:
    began, cpu = time.perf_counter(), time.process_time()

    def send(reply: Payload | None) -> None:
        # What users print must not wait in a buffer for an exit that never flushes it.
        flush_output()
        serialized = channel.serialize(reply)
        channel.post(
            ("reply", task, began, time.perf_counter() - began, time.process_time() - cpu),
            serialized,
        )

    tasks.advance(task, send)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):
            continue
