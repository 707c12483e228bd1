"""`cache`."""

import copy
import threading
from bisect import bisect_right
from contextlib import closing
from dataclasses import field
from typing import Any, Protocol

import numpy as np

from mploader.checkpoint.envelope import as_json
from mploader.checkpoint.position_shapes import COUNT
from mploader.checkpoint.replay.members import varied
from mploader.data.columns.convert import to_columns
from mploader.data.columns.copying import own_objects
from mploader.graph import Chunk, Chunks, Context, Position, positions
from mploader.graph.node import Identity, Node, Stream, Traits, walk
from mploader.graph.numbering import Ops
from mploader.order import hashing


class Kept(Protocol):
    """The first `count` elements of a stream, or all of them if `complete`."""

    complete: bool

    @property
    def count(self) -> int: ...

    def starting_at(self, start: int) -> Chunk:
        """None of them, if it turns out to have fewer than it said."""

    def expect(self) -> None:
        """The input is about to be read, and `offer` or `finish` will follow."""

    def offer(self, chunk: Chunk, start: int) -> None: ...

    def finish(self, count: int) -> None:
        """The stream has ended, after so many."""

    def close(self) -> None: ...


class _Prefix:
    """Implements `Kept`, in memory."""

    def __init__(self) -> None:
        self.complete = False
        self._chunks: list[Chunk] = []
        self._ends: list[int] = []
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return self._ends[-1] if self._ends else 0

    def expect(self) -> None:
        pass

    def offer(self, chunk: Chunk, start: int) -> None:
        """Keeps the chunk if it is the next. A failure is not kept, since it may not recur."""
        with self._lock:
            if start == self.count and not chunk.failures():
                self._chunks.append(copied(chunk).at(copy.deepcopy(chunk.positions)))
                self._ends.append(start + len(chunk))

    def starting_at(self, start: int) -> Chunk:
        index = bisect_right(self._ends, start)
        chunk = self._chunks[index]
        return copied(chunk.slice(len(chunk) - (self._ends[index] - start), len(chunk)))

    def finish(self, count: int) -> None:
        self.complete = self.complete or count == self.count

    def close(self) -> None:
        pass


def copied(chunk: Chunk) -> Chunk:
    column = to_columns(chunk.column).take(np.arange(len(chunk))).materialized(np.empty)
    labels = chunk.keys.copy(), chunk.origins.copy()
    return Chunk(own_objects(column), *labels, chunk.positions, members=copy.copy(chunk.members))


class _Prefixes(dict[Any, _Prefix]):
    """Each process has its own."""

    _made_by: object = None

    def keep_if_made_by(self, content_key: object) -> None:
        if content_key != self._made_by:
            self.clear()
            self._made_by = content_key

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prefixes, ()


class Caching(Stream):
    """Its position is the input's position, and the number of elements before it."""

    kind = "cache"
    traits = Traits(keeps_elements=True, keeps_length=True)
    runs_in_lanes = replays = True
    # What comes before it stays at its first epoch.
    reshuffled_by, end_is_reshuffled = None, False

    key: Any = None
    """The user's stand-in for the functions before it."""

    def kept(self, context: Context, key: tuple[int, ...]) -> Kept:
        """`key` has all that the first epoch of one input depends on."""
        raise NotImplementedError

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        inner, count = position or (None, 0)
        key = context.seed, context.op(self).place, context.lane.number, context.lane.total
        start = positions.lazy(inner)
        salt = hashing.digest(context.pass_key, context.branch)

        def delivered(chunk: Chunk) -> Chunk:
            # Random ops after the cache must still draw anew in each epoch.
            located = positions.listed(chunk.positions, positions.counted(count))
            keys, members = hashing.derive(chunk.keys, salt), varied(chunk.all_members(), salt)
            return Chunk(chunk.column, keys, chunk.origins, located, chunk.failed, members)

        # What is kept has no lineage, and a trace must add nothing to it.
        is_used = not context.execution.is_trace
        with closing(self.kept(context, key) if is_used else _Prefix()) as kept:
            is_used = is_used and _lies_in(kept, inner, count)
            while is_used and count < kept.count and (chunk := kept.starting_at(count)):
                yield delivered(chunk)
                count, start = count + len(chunk), chunk.end()
            if is_used and kept.complete:
                return
            with context.at_first_epoch().read(self.input, start()) as reader:
                kept.expect()
                while chunk := (yield from reader.read()):
                    if is_used:
                        kept.offer(chunk, count)
                    yield delivered(chunk)
                    count += len(chunk)
                    kept.expect()
            if is_used:
                kept.finish(count)


def _lies_in(kept: Kept, inner: Position, count: int) -> bool:
    """Whether so many of the kept elements lead to that position of the input.

    If they do not, the count is from a run with other functions, and only the position can be trusted.
    """
    return inner is None or any(
        0 <= row < kept.count
        and (chunk := kept.starting_at(row))
        and as_json(chunk.positions(0, after)) == as_json(inner)
        for row, after in [(count - 1, True), (count, False)]
    )


def set_cache_keys(root: Node, ops: Ops, keys: dict[Identity, str]) -> None:
    """Gives caches on disk their content keys. One that is given none takes its own."""
    for node in walk(root):
        if isinstance(node, Caching):
            ops[node.identity].memo["key"] = keys.get(node.identity)


class Cache(Caching):
    prefixes: _Prefixes = field(default_factory=_Prefixes)

    def kept(self, context: Context, key: tuple[int, ...]) -> Kept:
        return self.prefixes.setdefault(key, _Prefix())
