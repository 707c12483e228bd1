"""The second half of `pack`: the ways of choosing which pieces share a row."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.checkpoint.replay.checks import Check, followed_by
from mploader.checkpoint.replay.members import combined, hash_in, records_in, varied, words_of
from mploader.checkpoint.replay.record import BUFFER, Loss, Replay
from mploader.data.columns.padding import padding_of
from mploader.data.columns.types import (
    Column,
    Indices,
    Record,
    offsets_of,
)
from mploader.data.elements.structure import Layout
from mploader.errors import ElementError
from mploader.functions.calls import failure_at
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.node import Node, Stream
from mploader.graph.positions import Positions
from mploader.ops.batch import batches_of, count_tokens
from mploader.ops.sequences.filling import Filling
from mploader.ops.sequences.packed_rows import PackedRows
from mploader.ops.sequences.pieces import (
    Alike,
    Cutting,
    alike_in,
    cut,
    cut_at_end_of_row,
    joined,
    longest,
    must_stay_whole,
    pieces_of,
    sequences_in,
)
from mploader.ops.sequences.separators import Separator, Sequences, called, check_keys
from mploader.ops.sequences.windowed import Windowed
from mploader.order import hashing
from mploader.order.hashing import Keys

_BARE_NAMES = ("tokens", "segment_ids", "positions")
MODES = ("next_fit", "concatenate", "best_fit")


class Packing(Stream):
    """What the modes have in common. Its input is made by `pieces_of`."""

    shown: ClassVar[tuple[str, ...]] = ("length",)
    gives_batches = True
    runs_in_lanes = True

    length: int
    padding: Any
    """A number, or a dict of them. It moves no position, so a resume may change it."""
    broadcast: bool
    max_segments: int | None

    def rows_of(self, chunk: Chunk, ends: Any, context: Context) -> Chunk:
        """A row of the pieces up to each of `ends`."""

        def one_row(column: Column) -> Any:
            pieces = column.rows()
            return self._laid_out(joined(pieces), np.array([len(pieces)]), context).rows()[0]

        def all_rows(column: Column) -> Column | None:
            # Where dtypes differ, a row's own pieces decide its dtype, whatever the chunk holds.
            sequences = sequences_in(column)
            return self._laid_out(sequences, counts, context) if sequences else None

        counts = ends - np.concatenate([[0], ends[:-1]])
        return batches_of(self, context, chunk, counts, one_row, all_rows)

    def _laid_out(self, sequences: Sequences, counts: Indices, context: Context) -> Record:
        """Rows of so many pieces each."""
        names = _names(sequences)
        if twice := [name for name in names if names.count(name) > 1]:
            raise ElementError(f"pack would make two fields called {twice[0]!r}; rename one")
        check_keys("padding_values", self.padding, sequences.keys())
        rows, fields = PackedRows(counts, self.length), list[Column]()
        layout = Layout(dict, tuple(sequences))
        padding = padding_of(None, self.padding, self.broadcast)
        for index, (key, field) in enumerate(sequences.items()):
            own = padding.field(layout, index, "element")
            values = own.widened(field.dense.array, called(key))
            fields += rows.columns(values, field.offsets, own.scalar(values.dtype, called(key)))
        tokens = int(next(iter(sequences.values())).offsets[-1])
        count_tokens(self, context, tokens, len(counts) * self.length)
        return Record(Layout(dict, tuple(names)), fields, len(counts))


def _names(keys: Iterable[Any]) -> list[Any]:
    return [
        name
        for key in keys
        for name in (
            _BARE_NAMES if key is None else (key, f"{key}_segment_ids", f"{key}_positions")
        )
    ]


def pack(
    node: Node,
    length: int,
    mode: str,
    separator: Separator,
    padding: Any,
    window: int,
    overflow: str | None,
    max_segments: int | None,
    name: str | None,
) -> Node:
    cutting = Cutting(length, mode == "concatenate", separator, overflow)
    common: dict[str, Any] = {
        "inputs": (pieces_of(node, cutting, name or "pack"),),
        "part_of": name,
        "length": length,
        "padding": padding,
        "broadcast": separator.broadcast,
        "max_segments": max_segments,
    }
    if mode == "concatenate":
        op = _LimitedConcatenating if max_segments else Concatenating
        return op(**common, cuts_any=overflow == "split")
    if mode == "best_fit":
        return (_LimitedBestFit if max_segments else BestFit)(**common, window=window)
    return (_LimitedNextFit if max_segments else NextFit)(**common)


class NextFit(Packing):
    """Fills a row with pieces in order, until the next does not fit. A failure ends a row too."""

    kind = "pack rows"

    def stream(self, context: Context, position: Position) -> Chunks:
        with context.read(self.input, position) as reader:
            wanted = 1
            while (yield from reader.fill(wanted)):
                chunk = reader.peek()
                ends = self._row_ends(alike_in(chunk), len(chunk))
                if reader.drained:
                    ends.append(len(chunk))
                if ends:
                    yield self.rows_of(reader.take(ends[-1]), np.array(ends), context)
                wanted = reader.available + 1

    def _row_ends(self, groups: list[Alike], count: int) -> list[int]:
        lengths = defaultdict[Any, Indices](lambda: np.zeros(count, np.int64))
        for rows, sequences in groups:
            for key, field in sequences.items():
                lengths[key][rows] = np.diff(field.offsets)
        # For each piece, the first that would not fit into a row which began with it.
        breaks = _breaks(groups, count)
        after = breaks[np.searchsorted(breaks, np.arange(count), "right")]
        for offsets in map(offsets_of, lengths.values()):
            fitting = np.searchsorted(offsets, offsets[:-1] + self.length, "right") - 1
            after = np.minimum(after, fitting)
        if self.max_segments:
            after = np.minimum(after, np.arange(count) + min(count, self.max_segments))
        following, ends = after.tolist(), [0]
        while following[ends[-1]] < count:
            ends.append(following[ends[-1]])
        return ends[1:]


class _LimitedNextFit(NextFit):
    shown = ("length", "max_segments")


def _field_sets(groups: list[Alike], count: int) -> Indices:
    """For each piece, a number that is equal for those that may share a row. A failure shares none."""
    numbers, known = -1 - np.arange(count), dict[frozenset[Any], int]()
    for rows, sequences in groups:
        numbers[rows] = known.setdefault(frozenset(sequences), len(known))
    return numbers


def _breaks(groups: list[Alike], count: int) -> Indices:
    """The pieces that cannot share a row with the one before, and then `count`."""
    if len(groups) == 1 and len(groups[0].rows) == count:
        return np.array([count])
    return np.append(np.flatnonzero(np.diff(_field_sets(groups, count))) + 1, count)


def _sizes(groups: list[Alike], count: int) -> Indices:
    """For each piece, the length of its longest field. Only that of a failure is 0."""
    sizes = np.zeros(count, np.int64)
    for rows, sequences in groups:
        sizes[rows] = longest(sequences)
    return sizes


class Concatenating(Packing):
    """Cuts rows from sequences laid end to end. A failure, or a change of fields, ends a row early.

    Its position is `[input position, tokens delivered of the sequence there]`.
    """

    kind = "pack end to end"
    replays = True

    cuts_any: bool
    """Or else only plain text: the rows that would share any other sequence fail."""

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        check = Check("pack", position)
        return check.guarding(self._rows(context, check))

    def _rows(self, context: Context, check: Check) -> Chunks:
        start, offset = check.own or (None, 0)
        with context.read(self.input, start) as reader:
            wanted = 1
            while (yield from reader.fill(wanted)):
                chunk = reader.peek()
                words = words_of(chunk)
                check.compare(hash_in(words[0]), chunk.slice(0, 1))
                groups = alike_in(chunk)
                sizes = _sizes(groups, len(chunk))[: _breaks(groups, len(chunk))[0]]
                if not sizes[0]:
                    failed = reader.take(1)
                    yield failed.at(partial(_around_failure, failed.positions, offset))
                    offset, wanted = 0, 1
                    continue
                if offset >= sizes[0]:
                    yield Chunk.of_misfit("the state points past the end of a sequence to pack")
                    return
                bounds, is_whole = offsets_of(sizes), reader.drained or len(sizes) < len(chunk)
                cuts = self._cuts(bounds, offset, is_whole)
                if len(cuts) > 1:
                    yield self._cut_rows(chunk, words, groups, bounds, cuts, context)
                used = int(np.searchsorted(bounds, cuts[-1], "right")) - 1
                reader.take(used)
                offset = int(cuts[-1] - bounds[used])
                wanted = 1 if is_whole else reader.available + 1

    def _cuts(self, bounds: Indices, offset: int, is_whole: bool) -> Indices:
        """`offset`, and the end of each row. With `is_whole`, no more tokens come for the last."""
        last = bounds[-1] + (self.length if is_whole else 1)
        cuts: Indices = np.minimum(np.arange(offset, last, self.length), bounds[-1])
        return cuts

    def _cut_rows(
        self,
        chunk: Chunk,
        words: Keys,
        groups: list[Alike],
        bounds: Indices,
        cuts: Indices,
        context: Context,
    ) -> Chunk:
        """`bounds` of the sequences and `cuts` of the rows both count the chunk's tokens."""
        edges = np.union1d(cuts, bounds[(bounds > cuts[0]) & (bounds < cuts[-1])])
        parents = np.searchsorted(bounds, edges[:-1], "right") - 1
        starts, stops = edges[:-1] - bounds[parents], edges[1:] - bounds[parents]
        column = cut(groups, parents, starts, stops)
        pieces = Chunk(column, hashing.derive(chunk.keys[parents], starts), chunk.origins[parents])
        if context.op(self).is_replayed:
            pieces.members = varied(words[parents], starts)
        made = self.rows_of(pieces, np.searchsorted(edges, cuts[1:]), context)
        if not self.cuts_any:
            made = made.failing(self._refusals(chunk, groups, bounds, cuts, context))
        return made.at(positions.stepped(partial(_at_cut, chunk.positions, words, bounds, cuts)))

    def _refusals(
        self, chunk: Chunk, groups: list[Alike], bounds: Indices, cuts: Indices, context: Context
    ) -> dict[int, Failure]:
        """For the rows on both sides of each cut through a sequence that must stay whole."""
        parents = np.searchsorted(bounds, cuts, "right") - 1
        inside = np.flatnonzero(cuts > bounds[parents])
        whole = np.zeros(len(chunk), bool)
        for rows, sequences in groups:
            whole[rows] = must_stay_whole(sequences, np.arange(len(rows)))
        return {
            row: failure_at(self, context, cut_at_end_of_row(), chunk.origins[parents[index]])
            for index in inside[whole[parents[inside]]].tolist()
            for row in (index - 1, index)
            if 0 <= row < len(cuts) - 1
        }


class _LimitedConcatenating(Concatenating):
    """A row also ends with its last segment. The rest of a sequence that was cut counts as one."""

    shown = ("length", "max_segments")

    max_segments: int

    def _cuts(self, bounds: Indices, offset: int, is_whole: bool) -> Indices:
        starts, cuts = bounds.tolist(), [offset]
        while cuts[-1] < starts[-1]:
            end = cuts[-1] + self.length
            if (first_over := bisect_right(starts, cuts[-1]) - 1 + self.max_segments) < len(starts):
                end = min(end, starts[first_over])
            if end > starts[-1] and not is_whole:
                break
            cuts.append(min(end, starts[-1]))
        return np.array(cuts)


def _around_failure(source: Positions, offset: int, row: int, after: bool) -> Position:
    return [source(row, after), 0 if after else offset]


def _at_cut(source: Positions, words: Keys, bounds: Indices, cuts: Indices, rows: int) -> Position:
    sequence = int(np.searchsorted(bounds, cuts[rows], "right")) - 1
    if not (offset := int(cuts[rows] - bounds[sequence])):
        return [source(max(0, sequence - 1), sequence > 0), 0]
    loss, reached = (
        Loss(records_in(words[sequence : sequence + 1])),
        partial(source, sequence, True),
    )
    own = [source(sequence, False), offset]
    return Replay(BUFFER, own, hash_in(words[sequence]), loss, followed_by(reached, 0))


class BestFit(Packing, Windowed):
    """Best-fit decreasing. Rows come in the order of their first pieces, so not by length."""

    kind = "pack by best fit"
    shown: ClassVar[tuple[str, ...]] = ("length", "window")
    called = "pack"

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        groups, rows = alike_in(chunk), []
        sizes, field_sets = _sizes(groups, len(chunk)), _field_sets(groups, len(chunk))
        for number in range(field_sets.max() + 1):
            pieces = np.flatnonzero(field_sets == number)
            rows += self._rows(pieces, sizes[pieces])
        rows = sorted(map(sorted, rows))
        ordered = chunk.take(np.concatenate(rows))
        counts = np.array(list(map(len, rows)))
        made = self.rows_of(ordered, np.cumsum(counts), context)
        made.members = combined(words_of(ordered), counts)
        return made

    def _rows(self, pieces: Indices, sizes: Indices) -> list[list[int]]:
        return _best_fit(pieces, sizes, self.length)


class _LimitedBestFit(BestFit):
    shown = ("length", "window", "max_segments")

    max_segments: int

    def _rows(self, pieces: Indices, sizes: Indices) -> list[list[int]]:
        rows = super()._rows(pieces, sizes)
        if max(map(len, rows)) <= self.max_segments:
            return rows
        # Best fit leaves the short pieces to the last rows, which the limit would leave nearly empty.
        rows = Filling(self.length, self.max_segments).batches(sizes)
        return [pieces[row].tolist() for row in rows]


def _best_fit(pieces: Indices, sizes: Indices, length: int) -> list[list[int]]:
    """Longest first, each piece goes into the row that it leaves the least room in."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    order = np.argsort(-sizes, kind="stable")
    for piece, size in zip(pieces[order].tolist(), sizes[order].tolist(), strict=True):
        if (index := bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(index)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(piece)
        insort(rooms, (room - size, row))
    return rows
