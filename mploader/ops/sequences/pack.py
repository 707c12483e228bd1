"""`pack`: the ways of choosing which pieces share a row."""

from bisect import bisect_left, insort
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT
from mploader.data.columns.types import Column, Indices, RaggedColumn, Record, Rows, offsets_of
from mploader.data.elements.structure import Layout
from mploader.functions.calls import failure_at
from mploader.graph import Chunk, Chunks, Context, Failure, Position, positions
from mploader.graph.node import Node
from mploader.graph.positions import Positions
from mploader.ops.sequences.overflow import cut_at_end_of_row, must_stay_whole
from mploader.ops.sequences.pieces import Cutting, as_sequences, longest, pieces_of, sequences_in
from mploader.ops.sequences.rows import Packing
from mploader.ops.sequences.separators import Separator, Sequences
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
                ends = self._row_ends(chunk.column, sequences_in(chunk))
                if reader.drained:
                    ends.append(len(chunk))
                if ends:
                    yield self.rows_of(reader.take(ends[-1]), np.array(ends), context)
                wanted = reader.available + 1

    def _row_ends(self, pieces: Column, sequences: Sequences | None) -> list[int]:
        if sequences is None:
            return self._ends_one_by_one(pieces.rows())
        # For each piece, the first that would not fit into a row which began with it.
        fitting = [
            np.searchsorted(f.offsets, f.offsets + self.length, "right") for f in sequences.values()
        ]
        after, ends = (np.min(fitting, axis=0) - 1).tolist(), [0]
        while after[ends[-1]] < len(pieces):
            ends.append(after[ends[-1]])
        return ends[1:]

    def _ends_one_by_one(self, pieces: list[Any]) -> list[int]:
        ends, used = [], dict[Any, int]()
        for index, piece in enumerate(pieces):
            failed = type(piece) is Failure
            sizes = {None: self.length} if failed else {k: len(v) for k, v in piece.items()}
            fits = sizes.keys() == used.keys() and all(
                used[k] + n <= self.length for k, n in sizes.items()
            )
            if index and (failed or not fits):
                ends.append(index)
            used = {k: used[k] + n for k, n in sizes.items()} if fits else sizes
        return ends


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
                sequences = sequences_in(chunk)
                sizes = _first_run(chunk) if sequences is None else longest(sequences)
                if not len(sizes):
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
                    yield self._cut_rows(chunk, sequences, bounds, cuts, context)
                used = int(np.searchsorted(bounds, cuts[-1], "right")) - 1
                reader.take(used)
                offset = int(cuts[-1] - bounds[used])
                wanted = 1 if is_whole else reader.available + 1

    def _cut_rows(
        self,
        chunk: Chunk,
        sequences: Sequences | None,
        bounds: Indices,
        cuts: Indices,
        context: Context,
    ) -> Chunk:
        """`bounds` of the sequences and `cuts` of the rows both count the chunk's tokens."""
        edges = np.union1d(cuts, bounds[(bounds > cuts[0]) & (bounds < cuts[-1])])
        parents = np.searchsorted(bounds, edges[:-1], "right") - 1
        starts, stops = edges[:-1] - bounds[parents], edges[1:] - bounds[parents]
        column: Column
        if sequences is None:
            rows = chunk.column.rows()
            column = Rows(
                [
                    {key: array[start:stop] for key, array in rows[parent].items()}
                    for parent, start, stop in zip(parents, starts, stops, strict=True)
                ]
            )
        else:
            fields = [
                RaggedColumn(field.values.slice(int(cuts[0]), int(cuts[-1])), edges - cuts[0])
                for field in sequences.values()
            ]
            column = Record(Layout(dict, tuple(sequences)), fields, len(parents))
        pieces = Chunk(column, hashing.derive(chunk.keys[parents], starts), chunk.origins[parents])
        made = self.rows_of(pieces, np.searchsorted(edges, cuts[1:]), context)
        if not self.cuts_any:
            made = made.failing(self._refusals(chunk, sequences, bounds, cuts, context))
        return made.at(positions.stepped(partial(_at_cut, chunk.positions, bounds, cuts)))

    def _refusals(
        self,
        chunk: Chunk,
        sequences: Sequences | None,
        bounds: Indices,
        cuts: Indices,
        context: Context,
    ) -> dict[int, Failure]:
        """For the rows on both sides of each cut through a sequence that must stay whole."""
        parents = np.searchsorted(bounds, cuts, "right") - 1
        inside = np.flatnonzero(cuts > bounds[parents])
        if sequences is None:
            rows = chunk.column.rows()
            alone = (as_sequences(rows[parent]) for parent in parents[inside])
            refused = np.array([must_stay_whole(each, np.array([0]))[0] for each in alone], bool)
        else:
            refused = must_stay_whole(sequences, parents[inside])
        return {
            row: failure_at(self, context, cut_at_end_of_row(), chunk.origins[parents[cut]])
            for cut in inside[refused].tolist()
            for row in (cut - 1, cut)
            if 0 <= row < len(cuts) - 1
        }


def _first_run(chunk: Chunk) -> Indices:
    """The sizes of the sequences before the first that failed or has other fields."""
    rows = chunk.column.rows()
    alike = takewhile(lambda row: type(row) is not Failure and row.keys() == rows[0].keys(), rows)
    return np.array([len(next(iter(row.values()))) for row in alike], np.int64)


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
        if (sequences := sequences_in(chunk)) is not None:
            rows = _best_fit(longest(sequences), self.length)
        else:
            pieces, rows = chunk.column.rows(), []
            sizes = np.array([max(map(len, piece.values())) for piece in pieces])
            for keys in dict.fromkeys(map(frozenset, pieces)):
                alike = np.flatnonzero([piece.keys() == keys for piece in pieces])
                rows += [alike[row].tolist() for row in _best_fit(sizes[alike], self.length)]
        rows = sorted(map(sorted, rows))
        ordered = chunk.take(np.concatenate(rows))
        return self.rows_of(ordered, np.cumsum(list(map(len, rows))), context)


def _best_fit(sizes: Indices, length: int) -> list[list[int]]:
    """Longest first, each piece goes into the row that it leaves the least room in."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    order = np.argsort(-sizes, kind="stable")
    for piece, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect_left(rooms, (size, 0))) < len(rooms):
            room, row = rooms.pop(place)
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(piece)
        insort(rooms, (room - size, row))
    return rows
