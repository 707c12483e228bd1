"""Calling a function on the elements of a chunk: timed, and with each failure put to its element."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from mploader.data.columns.types import Indices, Rows
from mploader.functions.read_faults import ReadFaults
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context
from mploader.graph.failure import Failure, Severity, preview
from mploader.graph.lineage import name_in_source
from mploader.graph.measuring.heartbeat import ELEMENT, NO_ELEMENT, tags
from mploader.graph.node import Node
from mploader.graph.origins import sharpener

Function = Callable[..., Any]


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
    where = f"in {context.op(node).timer.label}, at {name_in_source(node, int(origin))}"
    where += "".join(f", on input {preview(value)}" for value in shown)
    failure = Failure(error, Severity.FATAL if fatal else Severity.ELEMENT, where)
    failure.sharpen = sharpener(int(origin))
    failure.costs_batch = context.op(node).on_batches
    return failure


def begin_call(context: Context, origins: Indices) -> None:
    """Shows that one call on several elements begins, so that a crash or a stall names the first."""
    heartbeat = context.execution.clock.heartbeat
    heartbeat.enter(None)
    heartbeat.words[ELEMENT] = tags(origins[:1])[0]


def show_element(context: Context, tag: int = NO_ELEMENT) -> None:
    """Shows which element a crash or a stall is put down to from now on, by one of its `tags`."""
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
    words, word = context.execution.clock.heartbeat.words, ELEMENT
    results: list[Any] = []
    failed, began = chunk.failed, perf_counter()
    calls = timer.timed(zip(rows, tags(good.origins), strict=True), good.origins)
    with ReadFaults(results.__len__) as faults:
        for row, words[word] in calls:
            try:
                results.append(fn(*row) if unpack and type(row) is tuple else fn(row))
            except BaseException as error:
                results.append(failure_at(node, context, error, good.origins[len(results)], row))
                failed = True
                if results[-1].fatal:  # In an outage, each further call would use up its retries.
                    results += results[-1:] * (len(rows) - len(results))
                    break
    for index, fault in faults.by_row().items():
        results[index] = failure_at(node, context, fault, good.origins[index], rows[index])
        failed = True
    words[ELEMENT] = NO_ELEMENT
    timer.seconds_per_call = (perf_counter() - began) / max(1, len(rows))
    return with_results(chunk, results, failed)


def with_results(chunk: Chunk, results: list[Any], failed: bool) -> Chunk:
    """The chunk with `results` for its elements that had not failed."""
    for index, failure in chunk.failures().items():
        results.insert(index, failure)
    return chunk.holding(Rows(results), failed)
