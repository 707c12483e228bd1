"""The one loop that calls the user's function on each element of a chunk."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mploader.core import meter
from mploader.core.chunk import Chunk
from mploader.core.columns import Array, Rows
from mploader.core.failure import Failure, preview
from mploader.core.node import Node
from mploader.core.scope import Scope

Function = Callable[..., Any]

_SURE_TRUTH = frozenset({bool, np.bool_, int, str, bytes, list, type(None), Failure})


def failure_at(node: Node, scope: Scope, error: BaseException, origin: Any, *shown: Any) -> Failure:
    """The failure of `node` on the element from `origin`, whose value may be `shown`."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    where = meter.locate(scope.op(node).gauge.label, int(origin))
    return Failure(error, where + "".join(f", on input {preview(value)}" for value in shown))


def call_each(
    node: Node, scope: Scope, chunk: Chunk, bind: Callable[[Chunk], Function], unpack: bool = True
) -> Chunk:
    """Replaces each element by what a function returns for it, or by the failure of that call.

    `bind` gives the function for the elements that have not failed already. It is called on them
    in order, with a tuple as separate arguments if `unpack`.
    """
    good = chunk.without_failures()
    fn, rows = bind(good), good.column.rows()
    gauge, slots = scope.op(node).gauge, scope.run.meter.board.slots
    spread, slot = tuple if unpack else None, meter.ELEMENT
    results: list[Any] = []
    append, failed, began = results.append, chunk.failed, perf_counter()
    for row, slots[slot] in gauge.timed(
        zip(rows, meter.tags(good.origins), strict=True), good.origins
    ):
        try:
            append(fn(*row) if type(row) is spread else fn(row))
        except BaseException as error:
            append(failure_at(node, scope, error, good.origins[len(results)], row))
            failed = True
    slots[slot] = meter.NO_ELEMENT
    gauge.seconds_per_call = (perf_counter() - began) / max(1, len(rows))
    for index, failure in chunk.failures().items():
        results.insert(index, failure)
    return chunk.holding(Rows(results), failed)


def test_each(node: Node, scope: Scope, chunk: Chunk, predicate: Function) -> tuple[Chunk, Array]:
    """The chunk with the predicate's failures in it, and its verdicts. Failures count as true."""
    chunk = chunk.as_objects()
    verdicts = call_each(node, scope, chunk, lambda _: predicate)
    if not _SURE_TRUTH.issuperset(map(type, verdicts.column.rows())):
        # Asking for the truth of an array raises, which must count against its element.
        verdicts = call_each(node, scope, verdicts, lambda _: bool, unpack=False)
    truth = np.fromiter(map(bool, verdicts.column.rows()), bool, len(chunk))
    return chunk.failing(verdicts.failures()), truth
