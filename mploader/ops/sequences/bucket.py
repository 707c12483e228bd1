"""`bucket_by_sequence_length`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.columns.copying import own_objects
from mploader.columns.stack import Padding, stack
from mploader.columns.types import Column, Rows
from mploader.errors import ElementError
from mploader.graph import Chunk, Chunks, Context, Failure, Position
from mploader.graph.chunk import join
from mploader.graph.node import SpecOf, Stream
from mploader.graph.positions import LazyPosition
from mploader.graph.saving.position_shapes import COUNT
from mploader.ops.batch import as_list, batch_of, padded_spec
from mploader.ops.sequences.labels import Labelling, as_size, unlabelled


class AssignBucket(Labelling):
    kind = "bucket_by_sequence_length"
    shown = ("boundaries",)

    boundaries: tuple[float, ...]
    bounded: bool

    def label_of(self, *element: Any) -> int:
        length = as_size(self.fn(*element))
        bucket = sum(length >= boundary for boundary in self.boundaries)
        if self.bounded and bucket == len(self.boundaries):
            raise ElementError(
                f"pad_to_bucket_boundary needs lengths below the last boundary, not {length}"
            )
        return bucket


class _Waiting(NamedTuple):
    """Elements in a bucket, and the place in the input of the chunk that they came in."""

    chunk: Chunk
    read: int
    mark: LazyPosition


class Bucket(Stream):
    """Its position is `[input position, elements before it, done]`, from before all that waits.

    `done` has, for each bucket and then for failures, how far into the input all is delivered.
    """

    kind = "bucket batches"
    shown = ("sizes", "paddings", "drop_remainder")

    sizes: tuple[int, ...]
    paddings: tuple[Padding | None, ...]
    drop_remainder: bool

    def spec(self, of: SpecOf) -> Any:
        padding = self.paddings[0] and self.paddings[0]._replace(default=None)
        return padded_spec(self.input.input, of, None, padding)

    def _combine(self, bucket: int, column: Column) -> Any:
        return stack(column, self.paddings[bucket])

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, [COUNT] * (len(self.sizes) + 1)]

    def stream(self, context: Context, position: Position) -> Chunks:
        sizes = [*self.sizes, 1]
        start, read, done = position or (None, 0, [0] * len(sizes))
        done = list(done)
        waiting: list[list[_Waiting]] = [[] for _ in sizes]

        def batch(
            bucket: int, parts: list[Chunk], end: int, anchor: tuple[int, LazyPosition]
        ) -> Chunk:
            group, before = join([*(w.chunk for w in waiting[bucket]), *parts]), list(done)
            waiting[bucket], done[bucket] = [], end
            if bucket < len(self.sizes):
                element = batch_of(self, context, group, partial(self._combine, bucket))
                group = group.slice(0, 1).holding(Rows([element]), type(element) is Failure)
            return group.at(partial(_position, *anchor, before, list(done)))

        def oldest() -> tuple[int, LazyPosition]:
            places = [(parts[0].read, parts[0].mark) for parts in waiting if parts]
            return min([*places, (read, mark)], key=lambda place: place[0])

        with context.read(self.input, start) as reader:
            mark = reader.position
            while chunk := (yield from reader.read()):
                chunk, labels = unlabelled(chunk, len(self.sizes))
                buckets = np.array(labels, np.int64)
                fresh, anchor = read + np.arange(len(chunk)) >= np.array(done)[buckets], oldest()
                fresh[[row for row, failure in chunk.failures().items() if failure.fatal]] = True
                full, rests = [], []
                for bucket in np.unique(buckets[fresh]).tolist():
                    rows = np.flatnonzero(fresh & (buckets == bucket))
                    room = sizes[bucket] - sum(len(part.chunk) for part in waiting[bucket])
                    *groups, rest = np.split(rows, range(room, len(rows) + 1, sizes[bucket]))
                    full += [(int(group[-1]), bucket, group) for group in groups]
                    rests += [(bucket, rest)] if len(rest) else []
                full.sort(key=lambda item: item[0])
                batches = [
                    batch(b, [chunk.take(rows)], read + last + 1, anchor) for last, b, rows in full
                ]
                for bucket, rows in rests:
                    kept = chunk.take(rows)
                    kept = kept.holding(own_objects(kept.column.placed(np.empty)), kept.failed)
                    waiting[bucket].append(_Waiting(kept, read, mark))
                read, mark = read + len(chunk), reader.position
                yield join(batches)
            anchor = oldest()
            for bucket in range(len(self.sizes)):
                if waiting[bucket] and not self.drop_remainder:
                    yield batch(bucket, [], read, anchor)


class BucketGroups(Bucket):
    """Batches as lists of elements, for the user's own `collate`."""

    kind = "bucket groups"

    def spec(self, of: SpecOf) -> Any:
        return None

    def _combine(self, bucket: int, column: Column) -> Any:
        return as_list(column)


def _position(
    read: int, mark: LazyPosition, before: list[int], done: list[int], row: int, after: bool
) -> Position:
    return [mark(), read, list(done if after else before)]
