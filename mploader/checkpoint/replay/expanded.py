"""The output of a kernel that makes many items of one element, and the positions inside an element.

Their check is `[hash of the element, its length, sketch of the latest item]`. An element has either a
length, or items that must be told apart by their sketches, or neither if it is a dataset.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.replay.checks import Check
from mploader.checkpoint.replay.members import hash_in, varied, words_of
from mploader.checkpoint.replay.record import EXPANSION, GENERATOR, Loss, Replay
from mploader.data.columns.types import Array, Column, Indices
from mploader.graph.chunk import COUNT_BITS, HASH_BITS, Chunk
from mploader.graph.positions import Position, Positions
from mploader.order import hashing
from mploader.order.hashing import Keys

UNKNOWN_TOTAL = -1
_HALF = np.uint64(32)


class Runs(NamedTuple):
    """For each of the parents' `rows`, so many items, numbered from its first, out of its total."""

    rows: Indices
    counts: Indices
    firsts: Indices | int
    totals: Indices
    lengths: Indices
    """What the check compares. It is the total, unless the items are pieces of a sequence."""

    @classmethod
    def whole(cls, counts: Indices, lengths: Indices) -> "Runs":
        return cls(np.arange(len(counts)), counts, 0, counts, lengths)


def expanded(
    kind: str | None,
    parents: Chunk,
    words: Keys,
    column: Column,
    runs: Runs,
    is_replayed: bool,
    sketches: Array | None = None,
) -> Chunk:
    """`words` are those of the parents. Without a `kind`, the positions have no checks."""
    parent, ends = np.repeat(runs.rows, runs.counts), np.cumsum(runs.counts)
    offsets = ends - runs.counts - runs.firsts
    ordinals = np.arange(len(parent)) - np.repeat(offsets, runs.counts)
    words = words[runs.rows]
    table = np.array([runs.rows, ends, offsets, runs.totals, runs.lengths, words.view(np.int64)])
    located = partial(_position, kind, parents.positions, table, sketches)
    keys = hashing.derive(parents.keys[parent], ordinals)
    chunk = Chunk(column, keys, parents.origins[parent], located)
    if is_replayed:
        each = -(-(words & COUNT_BITS).view(np.int64) // np.maximum(1, runs.totals))
        words = (words ^ runs.lengths.astype(np.uint64) << _HALF) & HASH_BITS | each.view(np.uint64)
        ordinals += 0 if sketches is None else sketches.astype(np.int64) << 31
        chunk.members = varied(np.repeat(words, runs.counts), ordinals)
    return chunk


def _position(
    kind: str | None,
    parents: Positions,
    table: Indices,
    sketches: Array | None,
    row: int,
    after: bool,
) -> Position:
    run = table[:, np.searchsorted(table[1], row, "right")]
    parent, _, offset, total, length, _ = run.tolist()
    if not (done := row + after - offset) or kind is None:
        return [parents(parent, False), done]
    if done == total:
        return [parents(parent, True), None]
    if total != UNKNOWN_TOTAL:
        return inside(kind, parents, parent, run.view(np.uint64)[-1], done, length, None, total)
    sketch = int(sketches[row]) if after and sketches is not None else None
    return inside(kind, parents, parent, run.view(np.uint64)[-1], done, None, sketch)


def inside(
    kind: str,
    parents: Positions,
    row: int,
    word: np.uint64,
    inner: Position,
    length: int | None = None,
    sketch: int | None = None,
    total: int | None = None,
) -> Position:
    """The position at `inner` in a row of the parents."""
    records = int(word & COUNT_BITS)
    if total is not None:
        records = -(-records * (total - inner) // total)
    loss = Loss() if kind == GENERATOR else Loss(records, int(kind == EXPANSION))
    check = [hash_in(word), length, sketch]
    return [parents(row, False), Replay(kind, inner, check, loss, partial(parents, row, True))]


def compare_first(check: Check, chunk: Chunk, length: Any) -> None:
    """For a kernel that knows the length of each element. `chunk` starts with the one to replay."""
    if check.expected is not None:
        check.compare([hash_in(words_of(chunk)[0]), int(length), None], chunk.slice(0, 1))


def members_inside(word: np.uint64, inner: Chunk) -> Keys:
    """Those of the elements of a dataset that was made of the element with `word`."""
    return varied(words_of(inner), int(word))
