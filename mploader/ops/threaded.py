"""`map` and `random_map` with `threads`, or with an `async def` function."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

from mploader import arguments
from mploader.arguments import is_async
from mploader.data.elements.copying import own
from mploader.functions.awaiting import awaited
from mploader.functions.calls import failure_at, show_element, with_results
from mploader.functions.draws import DrawWatch
from mploader.functions.read_faults import RaisingReadFaults
from mploader.functions.seeded_calls import (
    call_and_detach,
    detached,
    reachable_from,
    refused_for_draws,
)
from mploader.graph import Chunk, Context, Position, Reader, Request, Started, then
from mploader.graph.kernel import Elementwise, Transformed
from mploader.graph.lane import Room
from mploader.graph.look_ahead import STEPS_UNDER_WAY, Pending, Starts, finished, look_ahead
from mploader.graph.measuring.heartbeat import tags
from mploader.graph.node import Traits
from mploader.io.remote.access import current
from mploader.ops.map import Map, RandomMap
from mploader.order import seeding

MOST_THREADS, _ASYNC_AT_ONCE = 1 << 14, 64
_SUSPECT_SECONDS = 0.2
"""A call that has taken this long is waited for, so that a timeout sees it stand still."""
_LEAST_STEP = 8


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all ops and epochs, since users keep sessions that are bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mploader async", daemon=True).start()
    return loop


class _Call:
    """Its future gives its result and its error, one of which is None."""

    __slots__ = ("arguments", "began", "future", "seconds")
    future: Future[tuple[Any, BaseException | None]]

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments, self.began, self.seconds = arguments, 0.0, 0.0

    def run(self, fn: Callable[..., Any]) -> tuple[Any, BaseException | None]:
        self.began = perf_counter()
        try:
            with RaisingReadFaults():
                return awaited(call_and_detach(fn, *self.arguments)), None
        except BaseException as error:
            return None, error
        finally:
            self.seconds = perf_counter() - self.began

    async def run_async(
        self, fn: Callable[..., Any], room: asyncio.Semaphore
    ) -> tuple[Any, BaseException | None]:
        async with room:
            self.began = perf_counter()
            try:
                with RaisingReadFaults():
                    return awaited(detached([await fn(*self.arguments)], self.arguments)), None
            except BaseException as error:
                return None, error
            finally:
                self.seconds = perf_counter() - self.began


class _Runner:
    """One op's threads, or its room on the event loop, in one process."""

    def __init__(self, fn: Callable[..., Any], count: int) -> None:
        self._fn, self._room = fn, asyncio.Semaphore(count)
        self.alarms = 0
        self._threads = (
            None if is_async(fn) else ThreadPoolExecutor(count, "mploader", current().claim_thread)
        )

    def start(self, call: _Call, alone: bool) -> None:
        if self._threads is None:
            work = call.run_async(self._fn, self._room)
            call.future = asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid()))
        elif alone:  # So that a crash or a stall shows this call's stack first.
            call.future = Future()
            call.future.set_result(call.run(self._fn))
        else:
            call.future = self._threads.submit(call.run, self._fn)


class _Calls(Pending):
    """Those for one chunk."""

    def __init__(self, node: "Threaded", chunk: Chunk, context: Context) -> None:
        self._node, self._chunk, self._context = node, chunk, context
        good, memo = chunk.without_failures(), context.op(node).memo
        self._origins, self._tags, self._rows = good.origins, tags(good.origins), good.column.rows()
        self._calls = list(map(_Call, node.arguments(good, self._rows, context)))
        self._ended = 0
        if (runner := memo.get(os.getpid())) is None:
            runner = memo[os.getpid()] = _Runner(node.fn, node.threads)
        self._runner: _Runner = runner
        self._watch = DrawWatch(reachable_from(node, context))
        self._start(self._calls)

    def _start(self, calls: list[_Call]) -> None:
        alone = self._context.execution.limits.one_at_a_time
        for call, tag in zip(calls, self._tags, strict=True):
            show_element(self._context, tag)
            self._runner.start(call, alone)
            if alone:
                call.future.result()

    def _drawn(self) -> list[str]:
        """The generators that these calls draw from. Any thread may have moved one, so the calls
        are made again to be sure, while this thread waits."""
        node, context, runner = self._node, self._context, self._runner
        habits, reachable = context.op(node).timer.habits, reachable_from(node, context)
        is_first, habits.is_known = not habits.is_known, True
        if node.ignore_draws or not ((is_first and reachable.look_again()) or self._watch.drawn()):
            return []
        runner.alarms += 1
        # Without workers, a training loop that draws would raise the alarm at every step.
        if not context.execution.in_worker and runner.alarms.bit_count() > 1:
            return []
        watch, calls = DrawWatch(reachable), [_Call(own(call.arguments)) for call in self._calls]
        self._start(calls)
        for call, tag in zip(calls, self._tags, strict=True):
            show_element(context, tag)
            call.future.result()
        return watch.drawn()

    def poll(self, seconds: float) -> Started:
        deadline = perf_counter() + seconds
        while self._ended < len(self._calls):
            call = self._calls[self._ended]
            if not call.future.done():
                show_element(self._context, self._tags[self._ended])
                is_suspect = call.began and perf_counter() - call.began > _SUSPECT_SECONDS
                timeout = None if is_suspect else max(0, deadline - perf_counter())
                if not wait([call.future], timeout).done:
                    return self
            self._ended += 1
        show_element(self._context)
        return self._results()

    def _results(self) -> Chunk:
        node, context, results, failed = self._node, self._context, [], self._chunk.failed
        if self._calls and (drawn := self._drawn()):
            how = "while several calls run at once"
            return refused_for_draws(node, context, self._chunk, drawn, how)
        for call, row, origin in zip(self._calls, self._rows, self._origins, strict=True):
            result, error = call.future.result()
            results.append(
                result if error is None else failure_at(node, context, error, origin, row)
            )
            failed = failed or error is not None
        seconds = [call.seconds for call in self._calls]
        context.op(node).timer.payer.totals.add(
            0.0, 0, list(zip(seconds, self._origins.tolist(), strict=True))
        )
        return with_results(self._chunk, results, failed)

    def cancel(self) -> None:
        for call in self._calls:
            call.future.cancel()


class Threaded(Elementwise):
    threads: int
    ignore_draws: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(random=isinstance(self, RandomMap), at_once=self.threads)

    def arguments(self, chunk: Chunk, rows: list[Any], context: Context) -> list[tuple[Any, ...]]:
        return [row if type(row) is tuple else (row,) for row in rows]

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return finished(_Calls(self, chunk, context))

    def get(self, request: Request, context: Context) -> Started:
        return then(lambda chunk: _Calls(self, chunk, context), context.start(self.input, request))

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        context = context.side_by_side(1)
        results = look_ahead(self._starts(reader, context), context.execution)
        yield from context.keeping(self, results, self.threads)
        return None

    def _starts(self, reader: Reader, context: Context) -> Starts:
        step = max(self.threads, _LEAST_STEP)
        while not reader.ended:
            if reader.available:
                # An idle lane would keep the results of all the steps that it has started.
                is_tight = (room := context.room) is not None and not _has_room(
                    room, step / self.threads
                )
                most = context.execution.limits.elements(self.threads if is_tight else step)
                fraction = STEPS_UNDER_WAY if is_tight else min(most, reader.available) / step
                yield _Calls(self, reader.take(most), context), fraction
            elif pause := reader.poll():
                yield pause


def _has_room(room: Room, rounds: float) -> bool:
    """For several steps of so many calls a thread, as far as any results have shown."""
    return room.own is not None and room.own.nbytes * rounds * STEPS_UNDER_WAY <= room.nbytes


class ThreadedMap(Threaded, Map):
    pass


class ThreadedRandomMap(Threaded, RandomMap):
    def arguments(self, chunk: Chunk, rows: list[Any], context: Context) -> list[tuple[Any, ...]]:
        generators = seeding.generators(context.entropy(self, self.seed), chunk.keys)
        return [
            (*given, rng)
            for given, rng in zip(super().arguments(chunk, rows, context), generators, strict=True)
        ]


def calls_at_once(fn: Any, threads: int | None) -> int | None:
    """From the user's `threads`. None is for a function that needs no op of this file."""
    if threads is None:
        return _ASYNC_AT_ONCE if arguments.is_async(fn) else None
    return arguments.integer("threads", threads, least=1, most=MOST_THREADS)
