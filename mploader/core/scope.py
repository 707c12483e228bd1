"""What a node needs to know, beyond its own parameters, in order to run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mploader.core import keys
from mploader.core.keys import Indices, Keys
from mploader.core.meter import Gauge, Meter
from mploader.core.pace import CHUNK_BYTES, STEP_SECONDS, TURN_SECONDS, Pace

# Time and size are checked only between steps, so this bounds what a sudden change in either costs.
_STEP_ELEMENTS = 512


class Described(Protocol):
    """The part of a node that gives it a place in its pipeline."""

    @property
    def identity(self) -> object: ...

    @property
    def label(self) -> str: ...

    @property
    def is_random(self) -> bool: ...

    def walk(self) -> Iterator[Described]: ...


@dataclass
class Op:
    """A node in one pipeline. `place` counts the random ops before it; `memo` is the node's own."""

    number: int
    place: int
    gauge: Gauge
    memo: dict[Any, Any] = field(default_factory=dict)


Ops = dict[object, Op]


def number_ops(root: Described, outer: Gauge | None = None) -> Ops:
    """An Op for each node under `root`. Inner datasets of one `outer` op share their gauges."""
    ops: Ops = {}
    place = 0
    for node in root.walk():
        if node.identity in ops:
            continue
        number = len(ops)
        if outer is None:
            gauge = Gauge(node.label)
        elif (known := outer.inner.get((number, node.label))) is not None:
            gauge = known
        else:
            gauge = Gauge(f"{outer.label} > {node.label}", outer)
            if len(outer.inner) < 256:  # Users may name inner ops after their elements.
                outer.inner[number, node.label] = gauge
        ops[node.identity] = Op(number, place, gauge)
        place += node.is_random
    return ops


@dataclass
class Run:
    """Shared by all the cursors of one epoch in the coordinator, or of one split in a worker."""

    meter: Meter = field(default_factory=Meter)
    chunk_bytes: int = CHUNK_BYTES
    turn_seconds: float = TURN_SECONDS
    careful: bool = False
    """Work on one element at a time, to find the one that kills the process."""
    skipped: list[str] = field(default_factory=list)
    """The failures that `ignore_errors` dropped, until they are reported."""

    def clock(self) -> float:
        """What steps are sized by. Waiting counts for less, so a step may wait for a whole turn."""
        return time.thread_time() + time.perf_counter() * STEP_SECONDS / self.turn_seconds / 2

    def size(self, pace: Pace) -> int:
        return 1 if self.careful else min(pace.size, _STEP_ELEMENTS)


class Scope(NamedTuple):
    """`turn` tells epochs, passes and inner datasets apart; `branch`, the inputs of a mix."""

    seed: int
    turn: int
    branch: int
    ops: Ops
    run: Run

    @classmethod
    def of_epoch(cls, seed: int, epoch: int, ops: Ops, run: Run) -> Scope:
        return cls(seed, keys.digest(epoch), 0, ops, run)

    def at_first_epoch(self) -> Scope:
        return Scope.of_epoch(self.seed, 0, self.ops, self.run)

    def on_branch(self, index: int) -> Scope:
        """The scope of one of several inputs whose elements end up in the same stream."""
        return self._replace(branch=keys.digest(self.branch, index))

    def inside(self, outer: Described, root: Described, key: int) -> Scope:
        """The scope of the inner dataset that `outer` made from the element with `key`."""
        ops = number_ops(root, self.op(outer).gauge)
        return Scope(self.seed, keys.digest(key), 0, ops, self.run)

    def op(self, node: Described) -> Op:
        return self.ops[node.identity]

    def entropy(self, node: Described, seed: int | None) -> int:
        """The number that sets a random op apart: from its own seed, or else from its place."""
        own = (0, self.op(node).place) if seed is None else (1, seed)
        return int(keys.digest(self.seed, *own))


class Request(NamedTuple):
    """Elements wanted from an indexed node: their indices, and one turn for all or one for each."""

    indices: Indices
    turns: int | Keys

    def at(self, indices: Indices) -> Request:
        """Another index for each element."""
        return Request(indices, self.turns)

    def select(self, rows: Indices, indices: Indices) -> Request:
        """`indices`, each in the turn of one of this request's rows."""
        return Request(indices, self.turns if isinstance(self.turns, int) else self.turns[rows])

    def by_turn(self) -> Iterator[tuple[int, Indices]]:
        """Each turn, and the rows that are in it."""
        if isinstance(self.turns, int):
            yield self.turns, np.arange(len(self.indices))
        else:
            for turn in np.unique(self.turns).tolist():
                yield turn, np.flatnonzero(self.turns == np.uint64(turn))

    def keys(self, scope: Scope, ids: Indices | None = None) -> Keys:
        """The keys that a source gives to these elements, which it knows by index or by `ids`."""
        ids = self.indices if ids is None else ids
        result: Keys = keys.derive(keys.derive(self.turns, scope.branch), ids)
        return result
