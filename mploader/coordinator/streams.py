"""An epoch as its consumer sees it: portions of elements that are ready to hand over."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from mploader.core.chunk import EMPTY, Chunk
from mploader.core.columns import Rows
from mploader.core.failure import Failure
from mploader.core.meter import locate
from mploader.core.node import Node
from mploader.core.output import Output
from mploader.core.ownership import own_objects
from mploader.core.scope import Scope
from mploader.core.trail import Position, Trail


class Portion(NamedTuple):
    """Either elements or one failure, and the failures that `ignore_errors` dropped before it."""

    rows: deque[Any]
    trail: Trail
    nbytes: int = 0
    failure: Failure | None = None
    skipped: Sequence[str] = ()


class Reopen(Exception):
    """The stream cannot go on, but another can be opened where the consumer stands."""


class Stream(Protocol):
    def get(self) -> Portion | None:
        """Blocks for the next portion. None is the end."""

    def close(self) -> None:
        """From any thread. `get` then raises `Reopen`."""


def _prepared(chunk: Chunk, output: Output) -> Chunk:
    rows, failed = list(chunk.column.rows()), chunk.failed
    for index, row in enumerate(rows):
        try:
            rows[index] = row if type(row) is Failure else output.prepare(row)
        except Exception as error:
            rows[index], failed = Failure(error, locate("the output", chunk.origins[index])), True
    return chunk.holding(Rows(rows), failed)


def portions(chunk: Chunk, scope: Scope, output: Output | None) -> Iterator[Portion]:
    row_bytes = chunk.nbytes // max(1, len(chunk))
    if output is not None:
        chunk = _prepared(chunk, output)
    if scope.run.skipped:
        skipped, scope.run.skipped = scope.run.skipped, []
        yield Portion(deque(), chunk.trail, skipped=skipped)
    start = 0
    for stop, failure in [*chunk.failures().items(), (len(chunk), None)]:
        if start < stop:
            part = chunk.slice(start, stop)
            yield Portion(deque(part.column.rows()), part.trail, row_bytes * len(part))
        if failure is not None:
            yield Portion(deque(), chunk.slice(stop, stop + 1).trail, failure=failure)
        start = stop + 1


class InlineStream:
    """Runs the pipeline in the consumer's own thread."""

    def __init__(
        self, root: Node, scope: Scope, position: Position, output: Output | None = None
    ) -> None:
        self._portions = self._run(root, scope, position, output)
        self._superseded = False

    @staticmethod
    def _run(
        root: Node, scope: Scope, position: Position, output: Output | None
    ) -> Generator[Portion, None, None]:
        cursor = root.open(scope, position)
        try:
            for chunk in cursor:
                yield from portions(
                    chunk.holding(own_objects(chunk.column), chunk.failed), scope, output
                )
        finally:
            cursor.close()
        yield from portions(EMPTY, scope, output)

    def get(self) -> Portion | None:
        portion = None if self._superseded else next(self._portions, None)
        # Another thread may close the generator at any moment, which looks like its end.
        if portion is None and self._superseded:
            self.close()
            raise Reopen
        return portion

    def close(self) -> None:
        self._superseded = True
        with suppress(ValueError):  # Another thread is inside, and will close it at its next call.
            self._portions.close()
