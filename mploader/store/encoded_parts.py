"""The end of the pipeline that `save` runs: it cuts the stream into files, which workers encode."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Array, Rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position, Reader, positions
from mploader.graph.cursor import Cursor, Pause
from mploader.graph.kernel import Delegating, Kernel, Transformed
from mploader.graph.node import MAX_LENGTH, Traits
from mploader.store.format.part import Part, part_bytes
from mploader.store.writer import encode_from

_MOST_UNDER_WAY = 4
"""Each holds a file's elements and its bytes, of up to 64 MiB each."""
_NO_ID = np.zeros(1, np.int64)


class EncodedPart:
    """One file. Its size counts, so that reading ahead keeps to the budget."""

    def __init__(self, data: Array, part: Part) -> None:
        self.data, self.part = data, part

    def __sizeof__(self) -> int:
        return self.data.nbytes

    def __deepcopy__(self, memo: dict[int, Any]) -> "EncodedPart":
        return self


def _one(element: Any, position: Position) -> Chunk:
    return Chunk(Rows([element]), _NO_ID.view(np.uint64), _NO_ID, positions.fixed(position))


class EncodePart(Kernel):
    """Makes one file of all its input. Its inner position is the file's `extra`.

    It first gives the next file's number of rows, so that another worker can begin on that file
    while this one is compressed.
    """

    kind = "save"
    traits = Traits(expands=True)

    compression: str | None

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        if chunk := reader.take((yield from reader.fill(MAX_LENGTH))):
            elements, extra = encode_from(inner["first"], chunk.column, inner)
            yield _one(extra["next"], [0, inner])
            if context.execution.in_worker:
                yield Pause.WAITING  # Ends the turn, which sends that number.
            data, part = part_bytes(elements, self.compression, extra)
            yield _one(EncodedPart(np.frombuffer(data, np.uint8), part), [len(chunk), None])
        return None


@dataclass
class _Job:
    """A call of the kernel, and what has come of it."""

    reader: Reader
    end: Position
    first: int
    count: int
    next_rows: int = 0
    outcome: EncodedPart | Failure | None = None

    def poll(self) -> None:
        while self.outcome is None and self.reader.poll() is not Pause.WAITING:
            for reply in self.reader.take(self.reader.available).column.rows():
                if isinstance(reply, (EncodedPart, Failure)):
                    self.outcome = reply
                    self.reader.close()
                else:
                    self.next_rows = reply


class EncodedParts(Delegating):
    """Gives each file as an `EncodedPart`, and in between, how many elements have been read.

    Its position is `[input position, elements before it, rows of the next file]`. Those rows are 0
    at first: the first element is then encoded alone, to size the first file.
    """

    kind = "(to the store)"
    split_is = "one for each file"

    state_at: Callable[[Position], Any]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state_at": None}  # Workers have no use for it.

    def stream(self, context: Context, position: Position) -> Chunks:
        start, first, rows = position
        jobs, failed = deque[_Job](), list[Chunk]()
        source = Reader(_until_failure(context.open(self.input, start), failed), start)
        try:
            while jobs or not source.ended:
                for job in jobs:
                    job.poll()
                is_sized = not jobs or jobs[-1].next_rows > 0
                rows = jobs[-1].next_rows if jobs and is_sized else rows
                is_due = source.available >= max(1, rows) or (source.drained and not failed)
                if jobs and jobs[0].outcome is not None:
                    job = jobs.popleft()
                    if isinstance(job.outcome, Failure):
                        yield Chunk.of_failure(job.outcome, position)
                        return
                    if job.count:
                        position = [job.end, job.first + job.count, job.next_rows]
                        yield _one(job.outcome, position)
                elif source.available and is_due and is_sized and len(jobs) < _MOST_UNDER_WAY:
                    chunk = source.take(rows) if rows else source.peek().slice(0, 1)
                    end, count = chunk.end()(), len(chunk) if rows else 0
                    extra = {"state": self.state_at(end), "first": first}
                    jobs.append(_Job(self.delegate(chunk, context, extra), end, first, count))
                    first += count
                elif not source.drained and source.available < 2 * max(1, rows):
                    yield source.poll() or _one(first + source.available, position)
                elif jobs:
                    yield Pause.WAITING
                else:
                    break
            yield from failed
        finally:
            for reader in (source, *(job.reader for job in jobs)):
                reader.close()


def _until_failure(cursor: Cursor, failed: list[Chunk]) -> Chunks:
    """Its elements, made safe to keep. The first failure ends them, and is put into `failed`."""
    with Reader(cursor) as reader:
        while not failed and (chunk := (yield from reader.read())):
            count = next(iter(chunk.failures()), len(chunk))
            if count < len(chunk):
                failed.append(chunk.slice(count, count + 1))
            sound = chunk.slice(0, count)
            yield sound.holding(own_objects(sound.column))
