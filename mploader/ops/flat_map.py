"""`flat_map`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from mploader.core import meter, trail
from mploader.core.calls import Function, failure_at
from mploader.core.chunk import EMPTY, Chunk
from mploader.core.columns import Rows, size_of
from mploader.core.cursor import Chunks, Cursor, Reader, Reading
from mploader.core.errors import ElementTypeError
from mploader.core.failure import Failure
from mploader.core.kernel import Kernel, Transformed, children
from mploader.core.node import Node, Pipeline
from mploader.core.ownership import IMMUTABLE, own, own_rows
from mploader.core.pace import CHUNK_ELEMENTS, STEP_SECONDS
from mploader.core.scope import Scope
from mploader.core.trail import Position


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FlatMap(Kernel):
    """Within an element's expansion, the position is the inner dataset's, or a count of items."""

    kind = "flat_map"
    expands = expands_without_bound = True
    numbers_items: ClassVar[bool] = False
    """Whether errors should name the item, as the source element, and not the input."""

    fn: Function

    @property
    def function(self) -> Any:
        return self.fn

    def call(self, element: Any) -> Any:
        return self.fn(*element) if type(element) is tuple else self.fn(element)

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        with Reader(source) as reader:
            while chunk := (yield from reader.read()):
                output = _Output(chunk, scope, self.numbers_items)
                for row, element in enumerate(chunk.column.rows()):
                    failure = yield from self._expand(output, row, element, scope, inner)
                    if failure is not None:
                        yield from output.flush()
                        failed = chunk.slice(row, row + 1).holding(Rows([failure]), failed=True)
                        yield failed.along(trail.listed(failed.trail, trail.fixed(None)))
                    inner = None
                    if output.due():
                        yield from output.flush()
                yield from output.flush()
        return None

    def _expand(
        self, output: _Output, row: int, element: Any, scope: Scope, inner: Position
    ) -> Reading[Failure | None]:
        """Gives what comes of one element. Returns the failure that cut that short, if any."""
        if type(element) is Failure:
            return element
        try:
            output.show(row)
            result = self.call(element)
            if type(result) in (list, tuple):
                yield from output.add_list(row, result, inner or 0)
            elif not isinstance(result, Pipeline):
                yield from output.add_iterator(row, _iterate(result), inner or 0)
        except BaseException as error:
            if output.suspended:  # We are being closed; anything else came from the user's code.
                raise
            if self.numbers_items:
                return failure_at(self, scope, error, scope.run.meter.board.read().element)
            return failure_at(self, scope, error, output.source.origins[row], element)
        if isinstance(result, Pipeline):
            yield from output.flush()
            yield from self._dataset(output.source, row, result._node, scope, inner)
        return None

    def _dataset(self, chunk: Chunk, row: int, node: Node, scope: Scope, inner: Position) -> Chunks:
        outer = trail.within(chunk.trail, row)
        with closing(node.open(scope.inside(self, node, int(chunk.keys[row])), inner)) as cursor:
            for part in cursor:
                origins = np.full(len(part), chunk.origins[row])
                positions = trail.listed(outer, part.trail)
                yield Chunk(part.column, part.keys, origins, positions, part.failed)


def _iterate(result: Any) -> Iterator[Any]:
    try:
        return iter(result)  # type: ignore[no-any-return]
    except TypeError:
        if isinstance(result, Iterable) and not isinstance(result, np.ndarray):
            raise
        raise ElementTypeError(
            f"the function must return a Dataset or an iterable, not {type(result).__name__}"
        ) from None


class _Output:
    """Gathers the items of several elements' iterables into chunks of bounded time and size."""

    def __init__(self, source: Chunk, scope: Scope, numbers_items: bool) -> None:
        self.source = source
        self._numbers_items = numbers_items
        self._run = scope.run
        self._slots = scope.run.meter.board.slots
        self._tags = meter.tags(source.origins)
        self._restart()

    def _restart(self) -> None:
        self.suspended = False
        self._items: list[Any] = []
        self._runs: list[tuple[int, int, int]] = []
        self._room = 1 if self._run.careful else CHUNK_ELEMENTS
        self._deadline = perf_counter() + STEP_SECONDS

    def _allow_for(self, item: Any) -> None:
        self._room = min(self._room, max(1, self._run.chunk_bytes // size_of(item)))

    def show(self, row: int, item: int = 0) -> None:
        self._slots[meter.ELEMENT] = (
            item * meter.NEXT_ORIGIN if self._numbers_items else self._tags[row]
        )

    def due(self) -> bool:
        return len(self._items) >= self._room or perf_counter() > self._deadline

    def flush(self) -> Chunks:
        self.suspended = True
        if self._items:
            rows, firsts, counts = np.array(self._runs).T
            chunk = children(self.source, Rows(self._items), rows, counts, firsts)
            if self._numbers_items:
                chunk.origins = np.arange(firsts[0], firsts[0] + len(chunk))
            yield chunk
        elif self.due():
            yield EMPTY
        self._restart()

    def add_list(self, row: int, items: Any, start: int) -> Chunks:
        while start < len(items):
            self._allow_for(items[start])
            part = list(items[start : start + max(1, self._room - len(self._items))])
            self._items += own_rows(part)
            self._runs.append((row, start, len(part)))
            start += len(part)
            if self.due():
                yield from self.flush()

    def add_iterator(self, row: int, iterator: Iterator[Any], start: int) -> Chunks:
        slots = self._slots
        slot, step = (meter.ELEMENT, meter.NEXT_ORIGIN) if self._numbers_items else (meter.BEAT, 1)
        for skipped, _ in enumerate(islice(iterator, start), 1):
            slots[slot] += step
            if self.due():
                yield from self.flush()
                self.show(row, skipped)
        while True:
            items, deadline = self._items, self._deadline
            before = len(items)
            try:
                for item in iterator:
                    # Generators often fill and yield the same array or dict again and again.
                    items.append(item if type(item) in IMMUTABLE else own(item))
                    slots[slot] += step
                    if len(items) & 63 == 1:
                        self._allow_for(item)
                    if len(items) >= self._room or perf_counter() > deadline:
                        break
                else:
                    return
            finally:
                self._runs.append((row, start, len(items) - before))
            start += len(items) - before
            yield from self.flush()
            self.show(row, start)
