"""`pack`: the ways of choosing which pieces share a row."""

from bisect import bisect_left, insort
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.data.columns.types import Indices, offsets_of
from mploader.functions.calls import failure_at
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.node import Node
from mploader.graph.positions import Positions
from mploader.ops.sequences.overflow import cut_at_end_of_row, must_stay_whole
from mploader.ops.sequences.pieces import Alike, Cutting, alike_in, cut, longest, pieces_of
from mploader.ops.sequences.rows import Packing
from mploader.ops.sequences.separators import Separator
from mploader.ops.sequences.windowed import Windowed
from mploader.order import hashing

MODES = ("next_fit", "concatenate", "best_fit")


def pack(
    node: Node,
    length: int,
    mode: str,
    separator: Separator,
    padding: Any,
    window: int,
    overflow: str | None,
    name: str | None,
) -> Node:
    cutting = Cutting(length, mode == "concatenate", separator, overflow)
    common: dict[str, Any] = {
        "inputs": (pieces_of(node, cutting, name or "pack"),),
        "length": length,
        "padding": padding,
        "broadcast": separator.broadcast,
    }
    if mode == "concatenate":
        return Concatenating(**common, cuts_any=overflow == "split")
    return BestFit(**common, window=window) if mode == "best_fit" else NextFit(**common)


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
        following, ends = after.tolist(), [0]
        while following[ends[-1]] < count:
            ends.append(following[ends[-1]])
        return ends[1:]


def _field_sets(groups: list[Alike], count: int) -> Indices:
    """For each piece, a number that is equal for those that may share a row. A failure shares none."""
    numbers, known = -1 - np.arange(count), dict[frozenset[Any], int]()
    for rows, sequences in groups:
        numbers[rows] = known.setdefault(frozenset(sequences), len(known))
    return numbers


def _breaks(groups: list[Alike], count: int) -> Indices:
    """The pieces that cannot share a row with the one before, and then `count`."""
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

    cuts_any: bool
    """Or else only plain text: the rows that would share any other sequence fail."""

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        start, offset = position or (None, 0)
        with context.read(self.input, start) as reader:
            wanted = 1
            while (yield from reader.fill(wanted)):
                chunk = reader.peek()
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
                last = bounds[-1] + (self.length if is_whole else 1)
                cuts = np.minimum(np.arange(offset, last, self.length), bounds[-1])
                if len(cuts) > 1:
                    yield self._cut_rows(chunk, groups, bounds, cuts, context)
                used = int(np.searchsorted(bounds, cuts[-1], "right")) - 1
                reader.take(used)
                offset = int(cuts[-1] - bounds[used])
                wanted = 1 if is_whole else reader.available + 1

    def _cut_rows(
        self, chunk: Chunk, groups: list[Alike], bounds: Indices, cuts: Indices, context: Context
    ) -> Chunk:
        """`bounds` of the sequences and `cuts` of the rows both count the chunk's tokens."""
        edges = np.union1d(cuts, bounds[(bounds > cuts[0]) & (bounds < cuts[-1])])
        parents = np.searchsorted(bounds, edges[:-1], "right") - 1
        starts, stops = edges[:-1] - bounds[parents], edges[1:] - bounds[parents]
        column = cut(groups, parents, starts, stops)
        pieces = Chunk(column, hashing.derive(chunk.keys[parents], starts), chunk.origins[parents])
        made = self.rows_of(pieces, np.searchsorted(edges, cuts[1:]), context)
        if not self.cuts_any:
            made = made.failing(self._refusals(chunk, groups, bounds, cuts, context))
        return made.at(positions.stepped(partial(_at_cut, chunk.positions, bounds, cuts)))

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


def _around_failure(source: Positions, offset: int, row: int, after: bool) -> Position:
    return [source(row, after), 0 if after else offset]


def _at_cut(source: Positions, bounds: Indices, cuts: Indices, rows: int) -> Position:
    sequence = int(np.searchsorted(bounds, cuts[rows], "right")) - 1
    if (offset := int(cuts[rows] - bounds[sequence])) or not sequence:
        return [source(sequence, False), offset]
    return [source(sequence - 1, True), 0]


class BestFit(Packing, Windowed):
    """Best-fit decreasing. Rows come in the order of their first pieces, so not by length."""

    kind = "pack by best fit"
    shown = ("length", "window")

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        groups, rows = alike_in(chunk), []
        sizes, field_sets = _sizes(groups, len(chunk)), _field_sets(groups, len(chunk))
        for number in range(field_sets.max() + 1):
            pieces = np.flatnonzero(field_sets == number)
            rows += _best_fit(pieces, sizes[pieces], self.length)
        rows = sorted(map(sorted, rows))
        ordered = chunk.take(np.concatenate(rows))
        return self.rows_of(ordered, np.cumsum(list(map(len, rows))), context)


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
