"""An epoch as its consumer sees it: chunks whose elements are ready to hand over."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Rows
from mploader.graph import Chunk, Context, Failure, Reader
from mploader.graph.context import Notice
from mploader.graph.measuring.chunk_sizing import CHUNK_ELEMENTS
from mploader.graph.origins import FILLER, locate
from mploader.graph.positions import Positions
from mploader.plan.nodes.blank import blanked
from mploader.runtime.delivery.output import Output


class ReadyChunk(NamedTuple):
    """Elements, or one failure, or notices for the user."""

    rows: deque[Any]
    positions: Positions
    nbytes: int = 0
    failure: Failure | None = None
    notices: Sequence[Notice] = ()
    is_filler: bool = False


class Reopen(Exception):
    """The feed cannot go on, but another can be opened where the consumer stands."""


class Skipping(NamedTuple):
    """How a feed starts."""

    steps: int = 0
    """So many of its first elements are not wanted."""
    is_bare: bool = False
    """Whether it runs the bare pipeline, and so is of no use after those."""


NO_SKIPPING = Skipping()


class Feed(Protocol):
    handover: "Handover"

    def get(self) -> ReadyChunk | None:
        """Blocks for the next chunk. None is the end."""

    def close(self) -> None:
        """From any thread. `get` then raises `Reopen`."""


class Handover:
    """Makes the ready chunks of one feed. Elements that are skipped are neither built nor converted."""

    def __init__(self, output: Output | None, skipping: Skipping = NO_SKIPPING) -> None:
        self._output, self.is_bare = output, skipping.is_bare
        self.first_wanted = skipping.steps
        """Counted from the feed's start. The consumer may raise it while the feed runs."""
        self._made = 0

    def take(self, reader: Reader, context: Context) -> Iterator[ReadyChunk]:
        """A chunk may be a whole row group, whose rows as objects would take far more memory."""
        unwanted = CHUNK_ELEMENTS if self.is_bare else self.first_wanted - self._made
        chunk = reader.take(min(unwanted, CHUNK_ELEMENTS) if unwanted > 0 else CHUNK_ELEMENTS)
        self._made += len(chunk) - len(chunk.failures())
        if unwanted > 0:
            return ready_chunks(blanked(chunk), context, None)
        if context.execution.workers is None and context.execution.copies_objects:
            chunk = chunk.holding(own_objects(chunk.column), chunk.failed)
        return ready_chunks(chunk, context, self._output)


def _prepared(chunk: Chunk, output: Output) -> Chunk:
    rows, failed = list(chunk.column.rows()), chunk.failed
    for index, row in enumerate(rows):
        try:
            rows[index] = row if type(row) is Failure else output.prepare(row)
        except Exception as error:
            rows[index] = Failure(error, where=locate("the output", chunk.origins[index]))
            failed = True
    return chunk.holding(Rows(rows), failed)


def ready_chunks(chunk: Chunk, context: Context, output: Output | None) -> Iterator[ReadyChunk]:
    row_bytes = chunk.nbytes // max(1, len(chunk))
    if output is not None:
        chunk = _prepared(chunk, output)
    if context.execution.notices:
        yield ReadyChunk(deque(), chunk.positions, notices=context.execution.take_notices())
    start = 0
    for stop, failure in [*chunk.failures().items(), (len(chunk), None)]:
        if start < stop:
            part = chunk.slice(start, stop)
            rows, is_filler = deque(part.column.rows()), part.labels.origin(0) == FILLER
            yield ReadyChunk(rows, part.positions, row_bytes * len(part), is_filler=is_filler)
        if failure is not None:
            yield ReadyChunk(deque(), chunk.slice(stop, stop + 1).positions, failure=failure)
        start = stop + 1
