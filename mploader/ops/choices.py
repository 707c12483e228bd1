"""Streams of choices, read in blocks together with how often each input was chosen before."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import keys
from mploader.core.calls import call_each
from mploader.core.chunk import Chunk
from mploader.core.columns import SCALARS, Dense
from mploader.core.errors import ElementError, ElementTypeError
from mploader.core.failure import Failure, preview
from mploader.core.keys import Indices
from mploader.core.node import INFINITE, Node, SpecOf, limit_of
from mploader.core.packing import pack
from mploader.core.scope import Request, Scope
from mploader.core.spec import INT64

BLOCK = 4096
_ONE = 1 << 64


def as_choices(
    node: Node, scope: Scope, chunk: Chunk, count: int
) -> tuple[Indices, dict[int, Failure]]:
    """A chunk of choices among `count` inputs as an array, with `count` in place of bad ones."""
    column = pack(chunk.column)
    if isinstance(column, Dense) and len(column.shape) == 1 and column.dtype.kind in "iu":
        values = column.array.astype(np.int64)
        if ((values >= 0) & (values < count)).all():
            return values, {}

    def checked(choice: Any) -> int:
        value = np.asarray(choice)
        if value.ndim or value.dtype.kind not in "iu":
            raise ElementTypeError(f"a choice must be an integer scalar, not {preview(choice)}")
        if not 0 <= value < count:
            raise ElementError(f"choice {value} is out of range for {count} datasets")
        return int(value)

    chunk = call_each(node, scope, chunk, lambda _: checked, unpack=False)
    failures = chunk.failures()
    rows = [count if row in failures else value for row, value in enumerate(chunk.column.rows())]
    return np.array(rows, np.int64), failures


def ranks(choices: Indices, count: int) -> Indices:
    """For each choice, how many equal ones come before it."""
    order = np.argsort(choices, kind="stable")
    sizes = np.bincount(choices, minlength=count)
    result = np.empty_like(choices)
    result[order] = np.arange(len(choices)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return result


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class WeightedChoices(Node):
    """Endless random choices in proportion to `weights`.

    Each block holds every input's share, to within rounding, in random order. So the counts before
    any block have a closed form, and a split can start anywhere without replaying the stream.
    """

    kind = "weighted_choices"
    shown = ("weights", "seed")

    weights: tuple[float, ...]
    seed: int | None = None

    @property
    def is_random(self) -> bool:
        return True

    @cached_property
    def indexed(self) -> bool:
        return True

    @cached_property
    def cardinality(self) -> int:
        return INFINITE

    def spec(self, of: SpecOf) -> Any:
        return INT64

    @cached_property
    def _shares(self) -> list[int]:
        """Each weight as a fixed-point fraction of itself and those after it."""
        ratios = [weight.as_integer_ratio() for weight in self.weights]
        scale = max(denominator for _, denominator in ratios)
        whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
        return [weight * _ONE // sum(whole[i:]) for i, weight in enumerate(whole)]

    def counts_before(self, block: int, scope: Scope, turn: int) -> Indices:
        seed = keys.digest(scope.entropy(self, self.seed), turn, 2)
        counts, left = [], block * BLOCK
        for index, share in enumerate(self._shares):
            counts.append((left * share + keys.digest(seed, index)) // _ONE)
            left -= counts[-1]
        return np.array(counts, np.int64)

    def get(self, request: Request, scope: Scope) -> Chunk:
        values = np.empty(len(request.indices), np.int64)
        for turn, rows in request.by_turn():
            blocks, places = np.divmod(request.indices[rows], BLOCK)
            for block in np.unique(blocks).tolist():
                quota = self.counts_before(block + 1, scope, turn)
                quota -= self.counts_before(block, scope, turn)
                seed = keys.digest(scope.entropy(self, self.seed), turn, 3, block)
                here = blocks == block
                drawn = keys.permute(places[here], BLOCK, seed)
                values[rows[here]] = np.searchsorted(np.cumsum(quota), drawn, side="right")
        return Chunk(Dense(values, SCALARS), request.keys(scope), request.indices)


class Replica:
    """One process's copy of an indexed choice stream, in one turn."""

    def __init__(self, owner: Node, choices: Node, count: int, turn: int) -> None:
        self._owner, self._choices, self._count, self._turn = owner, choices, count, turn
        self._prefixes = [np.zeros(count, np.int64)]
        self._latest: tuple[int, Indices, Indices, dict[int, Failure]] | None = None

    def counts_before(self, block: int, scope: Scope) -> Indices:
        if isinstance(self._choices, WeightedChoices):
            return self._choices.counts_before(block, scope, self._turn)
        while len(self._prefixes) <= block:
            choices, _, _ = self._block(len(self._prefixes) - 1, scope)
            counts = np.bincount(choices, minlength=self._count)[: self._count]
            self._prefixes.append(self._prefixes[-1] + counts)
        return self._prefixes[block]

    def _block(self, block: int, scope: Scope) -> tuple[Indices, Indices, dict[int, Failure]]:
        if self._latest is None or self._latest[0] != block:
            before = np.append(self.counts_before(block, scope), 0)
            stop = min((block + 1) * BLOCK, limit_of(self._choices.cardinality))
            chunk = self._choices.fetch(Request(np.arange(block * BLOCK, stop), self._turn), scope)
            choices, failures = as_choices(self._owner, scope, chunk, self._count)
            self._latest = block, choices, before[choices] + ranks(choices, self._count), failures
        return self._latest[1:]

    def look_up(
        self, ordinals: Indices, scope: Scope
    ) -> tuple[Indices, Indices, dict[int, Failure]]:
        """For these places in the stream: the input chosen, the index into it, and any failures."""
        choices, offsets = np.empty_like(ordinals), np.empty_like(ordinals)
        failures = {}
        blocks, places = np.divmod(ordinals, BLOCK)
        for block in np.unique(blocks).tolist():
            rows = np.flatnonzero(blocks == block)
            all_choices, all_offsets, bad = self._block(block, scope)
            choices[rows], offsets[rows] = all_choices[places[rows]], all_offsets[places[rows]]
            for row in rows[choices[rows] == self._count].tolist():
                failures[row] = bad[int(places[row])]
        return choices, offsets, failures
