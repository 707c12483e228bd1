"""Holding elements back by label, until so many of one label have come."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Column, Rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position
from mploader.graph.chunk import join
from mploader.graph.node import Stream
from mploader.graph.positions import LazyPosition, stepped
from mploader.ops.batch import batch_of
from mploader.ops.sequences.sizes_and_groups import unlabelled

Done = dict[Any, int]
"""For each label, and None for failures: how far into the input all is delivered."""


class _Waiting(NamedTuple):
    """Elements of one label, and the offset in the input of the chunk that they came in."""

    chunk: Chunk
    read: int
    mark: LazyPosition


class Gathering(Stream):
    """Its position is `[input position, elements before it, Done]`, from before all that waits."""

    gives_batches = True
    runs_in_lanes = True

    drop_remainder: bool = False

    def size_of(self, label: Any) -> int:
        raise NotImplementedError

    def combine(self, context: Context, label: Any, column: Column) -> Any:
        raise NotImplementedError

    def saver(self) -> Any:
        """A function that makes JSON data of a `Done`. It must not hold this op."""
        raise NotImplementedError

    def loaded(self, saved: Any) -> Done:
        raise NotImplementedError

    def still_needed(self, done: Done, read: int) -> Done:
        """What a resume from so far into the input must know."""
        return {label: end for label, end in done.items() if end > read}

    def stream(self, context: Context, position: Position) -> Chunks:
        start, read, saved = position or (None, 0, None)
        done = {} if saved is None else self.loaded(saved)
        waiting: dict[Any, list[_Waiting]] = {}

        def groups(
            full: list[tuple[int, Any, list[Chunk]]], anchor: tuple[int, LazyPosition]
        ) -> Chunk:
            nonlocal done
            made = []
            for _, label, parts in full:
                group = join([*(each.chunk for each in waiting.pop(label, ())), *parts])
                if label is not None:
                    element = batch_of(self, context, group, partial(self.combine, context, label))
                    group = group.slice(0, 1).holding(Rows([element]), type(element) is Failure)
                made.append(group)
            before = self.still_needed(done, anchor[0])
            ends = [(label, end) for end, label, _ in full]
            done = before | dict(ends)
            return join(made).at(stepped(partial(_position, *anchor, self.saver(), before, ends)))

        def oldest() -> tuple[int, LazyPosition]:
            first = next(iter(waiting.values()), None)  # Labels are in the order of their arrival.
            return (read, mark) if first is None else (first[0].read, first[0].mark)

        with context.read(self.input, start) as reader:
            mark = reader.position
            while chunk := (yield from reader.read()):
                chunk, labels = unlabelled(chunk, None)
                fresh, fatal = defaultdict[Any, list[int]](list), chunk.fatal_row()
                for row, label in enumerate(labels):
                    if read + row >= done.get(label, 0) or row == fatal:
                        fresh[label].append(row)
                full, rests = [], []
                for label, rows in fresh.items():
                    size = 1 if label is None else self.size_of(label)
                    room = size - sum(len(part.chunk) for part in waiting.get(label, ()))
                    *whole, rest = np.split(np.array(rows), range(room, len(rows) + 1, size))
                    full += [
                        (read + int(each[-1]) + 1, label, [chunk.take(each)]) for each in whole
                    ]
                    rests += [(label, chunk.take(rest))] if len(rest) else []
                made = groups(sorted(full, key=lambda item: item[0]), oldest())
                for label, kept in rests:
                    kept = kept.holding(
                        own_objects(kept.column.materialized(np.empty)), kept.failed
                    )
                    waiting.setdefault(label, []).append(_Waiting(kept, read, mark))
                read, mark = read + len(chunk), reader.position
                yield made
            anchor = oldest()
            for label in () if self.drop_remainder else sorted(waiting):
                yield groups([(read, label, [])], anchor)


def _position(
    read: int, mark: LazyPosition, save: Any, before: Done, ends: list[tuple[Any, int]], rows: int
) -> Position:
    return [mark(), read, save(before | dict(ends[:rows]))]
