"""Calling the user's function on the elements of a chunk: timed, seeded, and with blame."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mploader.columns.types import Array, Indices, Rows
from mploader.determinism import seeding
from mploader.graph.blame.failure import Failure, Severity, preview
from mploader.graph.blame.heartbeat import ELEMENT, NO_ELEMENT, tags
from mploader.graph.blame.origins import locate, sharpener
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context
from mploader.graph.node import Node

Function = Callable[..., Any]

_SURE_TRUTH = frozenset({bool, np.bool_, int, str, bytes, list, type(None), Failure})


def failure_at(
    node: Node,
    context: Context,
    error: BaseException,
    origin: Any,
    *shown: Any,
    fatal: bool = False,
) -> Failure:
    """The failure of `node` on the element from `origin`, whose value may be `shown`."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    where = locate(context.op(node).timer.label, int(origin))
    where += "".join(f", on input {preview(value)}" for value in shown)
    failure = Failure(error, Severity.FATAL if fatal else Severity.ELEMENT, where)
    failure.sharpen = sharpener(int(origin))
    return failure


def begin_call(context: Context, origins: Indices) -> None:
    """Shows that one call on several elements begins, so that a crash or a stall names the first."""
    heartbeat = context.execution.clock.heartbeat
    heartbeat.enter(None)
    heartbeat.words[ELEMENT] = tags(origins[:1])[0]


def show_element(context: Context, tag: int = NO_ELEMENT) -> None:
    """Shows which element is to blame for a crash or a stall from now on, by one of its `tags`."""
    context.execution.clock.heartbeat.words[ELEMENT] = tag


def call_each(
    node: Node, context: Context, chunk: Chunk, fn: Function, unpack: bool = True
) -> Chunk:
    """Replaces each element by what `fn` returns for it, or by the failure of that call.

    It is called in order on the elements that have not failed already, with a tuple as separate
    arguments if `unpack`.
    """
    good = chunk.without_failures()
    rows, timer = good.column.rows(), context.op(node).timer
    words, spread = context.execution.clock.heartbeat.words, tuple if unpack else None
    results: list[Any] = []
    append, failed, began = results.append, chunk.failed, perf_counter()
    for row, tag in timer.timed(zip(rows, tags(good.origins), strict=True), good.origins):
        words[ELEMENT] = tag
        try:
            append(fn(*row) if type(row) is spread else fn(row))
        except BaseException as error:
            append(failure_at(node, context, error, good.origins[len(results)], row))
            failed = True
    words[ELEMENT] = NO_ELEMENT
    timer.seconds_per_call = (perf_counter() - began) / max(1, len(rows))
    for index, failure in chunk.failures().items():
        results.insert(index, failure)
    return chunk.holding(Rows(results), failed)


def test_each(
    node: Node, context: Context, chunk: Chunk, predicate: Function
) -> tuple[Chunk, Array]:
    """The chunk with the predicate's failures in it, and its verdicts. Failures count as true."""
    chunk = chunk.as_objects()
    verdicts = call_each(node, context, chunk, predicate)
    if not _SURE_TRUTH.issuperset(map(type, verdicts.column.rows())):
        # Asking for the truth of an array raises, which must count against its element.
        verdicts = call_each(node, context, verdicts, bool, unpack=False)
    truth = np.fromiter(map(bool, verdicts.column.rows()), bool, len(chunk))
    return chunk.failing(verdicts.failures()), truth


def call_together(
    node: Node, context: Context, chunk: Chunk, many: Function, one: Function
) -> Chunk:
    """`call_each` with `one`, by a single call of `many` on the list of all elements if that works.

    If it does not, `one` finds the element that is to blame. If none is, the user is told.
    """
    if context.execution.limits.one_at_a_time:
        return call_each(node, context, chunk, one)
    try:
        items = many(chunk.column.rows())
        if isinstance(items, (list, tuple)) and len(items) == len(chunk):
            return chunk.holding(Rows(list(items)))
        trouble = f"returned {preview(items)}, and not a list of {len(chunk)}"
    except (Exception, SystemExit) as error:
        trouble = f"raised {type(error).__name__}: {error}"
    chunk = call_each(node, context, chunk, one)
    call = f"{getattr(many, '__name__', 'the batched call')} of {node.label}"
    if not chunk.failed:
        context.warn(call, f"{call} {trouble}. Those elements were read again, one at a time.")
    elif all(isinstance(f.error, NotImplementedError) for f in chunk.failures().values()):
        # The source has no single reads, so it is the first error that tells what is wrong.
        remark = f"after {call} {trouble}"
        return chunk.failing({row: f.noting(remark) for row, f in chunk.failures().items()})
    return chunk


def call_with_generator(
    node: Node, context: Context, chunk: Chunk, fn: Function, seed: int | None
) -> Chunk:
    """`call_each`, with the element's own generator as a last argument."""
    generators = seeding.generators(context.entropy(node, seed), chunk.without_failures().keys)
    return call_each(node, context, chunk, lambda *element: fn(*element, next(generators)))


def call_seeded(node: Node, context: Context, chunk: Chunk, fn: Function) -> Chunk:
    """`call_each`, with the global generators seeded before each element."""
    seeds = iter(seeding.seed_words(context.entropy(node, None), chunk.without_failures().keys, 3))

    def call(*element: Any) -> Any:
        seeding.seed_globals(next(seeds))
        return fn(*element)

    with seeding.globals_kept():
        return call_each(node, context, chunk, call)
