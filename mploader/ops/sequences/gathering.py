"""Holding elements back by label, until so many of one label have come."""

import zlib
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mploader.checkpoint.replay.checks import Mark, Span, Trail
from mploader.checkpoint.replay.members import of_all, records_in, records_of
from mploader.checkpoint.replay.record import BUFFER, Loss
from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import Column, Indices, Rows
from mploader.graph import Chunk, Chunks, Context, Failure, Position, lineage
from mploader.graph.chunk import join
from mploader.graph.node import Stream
from mploader.graph.positions import LazyPosition, stepped
from mploader.ops.batch import batch_of
from mploader.ops.sequences.sizes_and_groups import unlabelled

Done = dict[Any, int]
"""For each label, and None for failures: how far into the input all is delivered."""


class _Anchor(NamedTuple):
    """The start of a chunk of the input."""

    read: int
    position: LazyPosition
    mark: Mark


class _Waiting(NamedTuple):
    """Elements of one label, and the chunk that they came in."""

    chunk: Chunk
    anchor: _Anchor


class _Made(NamedTuple):
    """What the positions of some groups need."""

    anchor: _Anchor
    span: Span
    taken: list[int]
    """For each group, the rows of the span that it needed."""
    records: list[int]
    held: int
    """The records that wait once the span has been read, and the groups have gone."""
    save: Any
    before: Done
    ends: list[tuple[Any, int]]


class Gathering(Stream):
    """Its position is `[input position, elements before it, Done]`, from before all that waits."""

    gives_batches = True
    runs_in_lanes = replays = True
    called: ClassVar[str]
    """The method that users know it by."""
    joins: ClassVar[lineage.Join] = lineage.Join.ROWS

    drop_remainder: bool = False

    @property
    def most_waiting(self) -> int:
        """How many elements may wait at once, or 0 if that is not known."""
        return 0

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
        trail = Trail(self.part_of or self.called, position)
        return trail.guarding(self._groups(context, trail))

    def _groups(self, context: Context, trail: Trail) -> Chunks:
        start, read, saved = trail.own or (None, 0, None)
        done, held = {} if saved is None else self.loaded(saved), 0
        waiting: dict[Any, list[_Waiting]] = {}

        def groups(
            full: list[tuple[int, Any, list[Chunk]]], anchor: _Anchor, span: Span, kept: int = 0
        ) -> Chunk:
            """`kept` counts the span's records that are in none of them, and are about to wait."""
            nonlocal done, held
            made, records = [], []
            for _, label, parts in full:
                earlier = [each.chunk for each in waiting.pop(label, ())]
                group = join([*earlier, *parts])
                held -= sum(map(records_of, earlier))
                records.append(records_of(group))
                made.append(group if label is None else self._group(context, label, group))
            before = self.still_needed(done, anchor.read)
            ends = [(label, end) for end, label, _ in full]
            done, held = before | dict(ends), held + kept
            taken = [max(1, end - read) for _, end in ends]
            state = _Made(anchor, span, taken, records, held, self.saver(), before, ends)
            return join(made).at(stepped(partial(_position, state)))

        def oldest() -> _Anchor:
            first = next(iter(waiting.values()), None)  # Labels are in the order of their arrival.
            return here if first is None else first[0].anchor

        with context.read_into_buffer(self, start, self.most_waiting) as reader:
            here = _Anchor(read, reader.position, trail.mark)
            while chunk := (yield from reader.read()):
                chunk, labels = unlabelled(chunk, None)
                span = trail.add(chunk, _numbers_for(labels))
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
                full.sort(key=lambda item: item[0])
                made = [groups(full, oldest(), span, sum(records_of(kept) for _, kept in rests))]
                for label, kept in rests:
                    kept = kept.holding(
                        own_objects(kept.column.materialized(np.empty)), kept.failed
                    )
                    waiting.setdefault(label, []).append(_Waiting(kept, here))
                read += len(chunk)
                here = _Anchor(read, reader.position, trail.mark)
                yield made.pop()  # So that an idle lane does not keep it.
            anchor, span = oldest(), trail.end(reader.position)
            for label in () if self.drop_remainder else sorted(waiting):
                yield groups([(read, label, [])], anchor, span)

    def _group(self, context: Context, label: Any, group: Chunk) -> Chunk:
        element = batch_of(self, context, group, partial(self.combine, context, label))
        made = group.slice(0, 1).holding(Rows([element]), type(element) is Failure)
        made.members = of_all(group) if context.op(self).is_replayed else None
        return lineage.of_groups(self, context, made, group, len(group), self.joins)


def _numbers_for(labels: list[Any]) -> Indices:
    numbers = {label: zlib.crc32(ascii(label).encode()) for label in set(labels)}
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def _position(made: _Made, rows: int) -> Position:
    anchor, span = made.anchor, made.span
    own = [anchor.position(), anchor.read, made.save(made.before | dict(made.ends[:rows]))]
    # Before the first group, all but its last element is needed. The end of the input always is.
    taken = made.taken[rows - 1] if rows else made.taken[0] - bool(span.words.any())
    held = made.held + sum(made.records[rows:]) - records_in(span.words[taken:])
    return span.replay(BUFFER, own, anchor.mark, taken, Loss(held), 0, made.save({}))
