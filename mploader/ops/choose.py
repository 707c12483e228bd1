"""`choose_from_datasets` and `sample_from_datasets`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.core import trail
from mploader.core.chunk import Chunk, weave
from mploader.core.columns import Dense, Rows
from mploader.core.cursor import Chunks, Cursor, Reader
from mploader.core.failure import Failure
from mploader.core.kernel import Kernel, Transformed
from mploader.core.keys import Indices
from mploader.core.node import INFINITE, UNKNOWN, Node, SpecOf, known_spec, limit_of
from mploader.core.scope import Request, Scope
from mploader.core.spec import Spec, common
from mploader.core.trail import Mark, Position, Trail
from mploader.ops.choices import BLOCK, Replica, as_choices, ranks
from mploader.ops.range import Range

_TURNS_KEPT = 4


def choose(datasets: Sequence[Node], choices: Node, stop_on_empty: bool, name: str | None) -> Node:
    spec = known_spec(choices)
    integer = isinstance(spec, Spec) and not spec.shape and "int" in str(spec.dtype)
    if spec is not None and not integer:
        raise TypeError(f"choice_dataset must hold integer scalars, but its elements are {spec}")
    if all(node.indexed for node in (*datasets, choices)):
        inputs = (Range(count=choices.cardinality, name="choice numbers"), choices, *datasets)
        return ReplicatedChoose(inputs=inputs, stop_on_empty=stop_on_empty, name=name)
    return Choose(inputs=(choices, *datasets), stop_on_empty=stop_on_empty, name=name)


def _with_failures(parts: list[Chunk], failures: dict[int, Failure]) -> list[Chunk]:
    """Adds bad choices as one more input to weave in."""
    if failures:
        zeros = np.zeros(len(failures), np.int64)
        column = Rows([failures[row] for row in sorted(failures)])
        parts.append(Chunk(column, zeros.view(np.uint64), zeros, failed=True))
    return parts


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ReplicatedChoose(Kernel):
    """Over indexed inputs: a kernel on the numbers of the choices, which are its first input.

    Whoever runs it works out from its own copy of the choices where each input stands. If no input
    can run out, it is indexed too.
    """

    kind = "choose_from_datasets"
    shown = ("stop_on_empty",)

    stop_on_empty: bool

    @property
    def datasets(self) -> tuple[Node, ...]:
        return self.inputs[2:]

    @property
    def is_costly(self) -> bool:
        return True

    @cached_property
    def indexed(self) -> bool:
        return all(node.cardinality == INFINITE for node in self.datasets)

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality if self.indexed else UNKNOWN

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.datasets])

    def _replica(self, scope: Scope, turn: int) -> Replica:
        memo, key = scope.op(self).memo, (scope.seed, scope.branch, turn)
        if key not in memo:
            if len(memo) >= _TURNS_KEPT:
                del memo[next(iter(memo))]
            memo[key] = Replica(self, self.inputs[1], len(self.datasets), turn)
        replica: Replica = memo[key]
        return replica

    def _pick(
        self, request: Request, choices: Indices, failures: dict[int, Failure], scope: Scope
    ) -> Chunk:
        parts = []
        for index, node in enumerate(self.datasets):
            if len(rows := np.flatnonzero(choices == index)):
                wanted = request.select(rows, request.indices[rows])
                parts.append(node.fetch(wanted, scope.on_branch(index)))
        return weave(_with_failures(parts, failures), choices)

    def get(self, request: Request, scope: Scope) -> Chunk:
        choices, offsets = np.empty_like(request.indices), np.empty_like(request.indices)
        failures = {}
        for turn, rows in request.by_turn():
            replica = self._replica(scope, turn)
            choices[rows], offsets[rows], bad = replica.look_up(request.indices[rows], scope)
            failures.update({int(rows[row]): failure for row, failure in bad.items()})
        return self._pick(request.at(offsets), choices, failures, scope)

    def transform(self, source: Cursor, scope: Scope, inner: Position) -> Transformed:
        run, pace = scope.run, scope.op(self).gauge.pace
        replica = self._replica(scope, scope.turn)
        with Reader(source) as reader:
            while chunk := (yield from reader.read(run.size(pace))):
                began = run.clock()
                assert isinstance(chunk.column, Dense)
                ordinals = chunk.column.array
                choices, offsets, failures = replica.look_up(ordinals, scope)
                lengths = np.array(
                    [*(limit_of(node.cardinality) for node in self.datasets), 1 << 62]
                )
                present = offsets < lengths[choices]
                end = self._end(replica, ordinals, lengths[:-1], present, scope)
                rows = np.flatnonzero(present[:end])
                failures = {row: failure for row, failure in failures.items() if row < end}
                picked = self._pick(
                    Request(offsets[rows], scope.turn), choices[rows], failures, scope
                )
                pace.record(len(chunk), run.clock() - began, picked.nbytes, run.chunk_bytes)
                yield picked.along(trail.spanning(chunk.trail, rows, rows))
                if end < len(chunk):
                    return True
        return None

    def _end(
        self, replica: Replica, ordinals: Indices, lengths: Indices, present: Any, scope: Scope
    ) -> int:
        """The row at which the stream ends, or one past them all."""
        if present.all():
            return len(ordinals)
        if self.stop_on_empty:
            return int(present.argmin())
        spent = (replica.counts_before(int(ordinals[0]) // BLOCK, scope) >= lengths).all()
        return 0 if spent else len(ordinals)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Choose(Node):
    """Over streams: follows the choices, its first input. Its position lists the inputs' own."""

    kind = "choose_from_datasets"
    shown = ("stop_on_empty",)

    stop_on_empty: bool

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.inputs[1:]])

    @cached_property
    def addressable(self) -> Node:
        choices, *datasets = (node.addressable for node in self.inputs)
        return choose(datasets, choices, self.stop_on_empty, self.name)

    def stream(self, scope: Scope, position: Position) -> Chunks:
        starts = position or [None] * len(self.inputs)
        with ExitStack() as stack:
            chooser = stack.enter_context(self.input.read(scope, starts[0]))
            readers = [
                stack.enter_context(node.read(scope.on_branch(index), starts[index + 1]))
                for index, node in enumerate(self.inputs[1:])
            ]
            while not all(r.ended for r in readers) and (chunk := (yield from chooser.read())):
                choices, failures = as_choices(self, scope, chunk, len(readers))
                start = 0
                while start < len(chunk):
                    if choices[start] < len(readers):
                        chosen = readers[choices[start]]
                        if not (yield from chosen.fill()) and self.stop_on_empty:
                            return
                    rows, stop = self._ready(choices, start, readers)
                    bad = {row: failure for row, failure in failures.items() if start <= row < stop}
                    yield _follow(
                        trail.spanning(chunk.trail, rows, rows), choices[rows], bad, readers
                    )
                    start = stop

    def _ready(self, choices: Indices, start: int, readers: list[Reader]) -> tuple[Indices, int]:
        """The choices from `start` that give an element without a wait, and where they stop."""
        ahead = choices[start : start + max(64, 4 * sum(reader.available for reader in readers))]
        available = np.array([*(reader.available for reader in readers), len(ahead)])
        passed_over = np.array([*(r.drained and not self.stop_on_empty for r in readers), False])
        present = ranks(ahead, len(available)) < available[ahead]
        blocked = ~(present | passed_over[ahead])
        count = int(blocked.argmax()) if blocked.any() else len(ahead)
        return start + np.flatnonzero(present[:count]), start + count


def _follow(
    chooser: Trail, choices: Indices, failures: dict[int, Failure], readers: list[Reader]
) -> Chunk:
    marks = [reader.mark for reader in readers]
    counts = np.bincount(choices, minlength=len(readers)).tolist()
    parts = [reader.take(count) for reader, count in zip(readers, counts, strict=False)]
    positions = partial(_position, chooser, choices, marks, [part.trail for part in parts])
    return weave(_with_failures(parts, failures), choices).along(positions)


def _position(
    chooser: Trail, choices: Indices, marks: list[Mark], trails: list[Trail], row: int, after: bool
) -> Position:
    counts = np.bincount(choices[: row + after], minlength=len(marks)).tolist()
    return [chooser(row, after), *map(trail.past, trails, marks, counts)]
