"""Streams of choices: made from weights, and read in strata with how often each input came before."""

from functools import cached_property
from typing import Any

import numpy as np

from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import SCALARS, Dense, Indices
from mploader.data.elements.spec import INT64
from mploader.errors import ElementError, ElementTypeError
from mploader.functions.calls import call_each
from mploader.graph import Chunk, Context, Failure, Request
from mploader.graph.failure import preview
from mploader.graph.lane import Lane
from mploader.graph.node import INFINITE, IndexedSource, Node, SpecOf, Traits, limit_of
from mploader.ops.mix.weights import Weights
from mploader.order.constants import STRATUM
from mploader.order.strata import Strata

_PASSES_KEPT = 64


def as_choices(
    node: Node, context: Context, chunk: Chunk, count: int
) -> tuple[Indices, dict[int, Failure]]:
    """A chunk of choices among `count` inputs as an array, with `count` for each bad one."""
    column = to_columns(chunk.column)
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

    chunk = call_each(node, context, chunk, checked, unpack=False)
    failures = chunk.failures()
    rows = [count if row in failures else value for row, value in enumerate(chunk.column.rows())]
    return np.array(rows, np.int64), failures


def occurrences(choices: Indices, count: int) -> Indices:
    """For each choice, how many equal ones come before it."""
    order = np.argsort(choices, kind="stable")
    sizes = np.bincount(choices, minlength=count)
    result = np.empty_like(choices)
    result[order] = np.arange(len(choices)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return result


class WeightedChoices(Weights, IndexedSource):
    """Endless random choices in proportion to `weights`, and then to those of the `later` phases.

    A phase takes its part of the choices that its weights would give from draw 0 on. So no phase
    depends on where it ends, or on any other.
    """

    kind = "weighted_choices"
    shown = ("weights", "seed")
    traits = Traits(random=True)
    reshuffled_by, end_is_reshuffled = "sample_from_datasets", True

    count: int = INFINITE
    seed: int | None = None

    def spec(self, of: SpecOf) -> Any:
        return INT64

    @cached_property
    def inputs_chosen(self) -> int:
        return max(len(phase.weights) for phase in self.phases)

    @cached_property
    def _strata(self) -> list[Strata]:
        return [Strata(phase.weights, self.inputs_chosen) for phase in self.phases]

    def still_drawn(self, draw: int, lane: Lane) -> list[int]:
        """The inputs that this draw or a later one may choose."""
        phases = self.phases[self.phase_of(draw, lane) :]
        return sorted({i for phase in phases for i, weight in enumerate(phase.weights) if weight})

    def counts_before(self, draw: int, context: Context, pass_key: int) -> Indices:
        entropy, firsts = context.entropy(self, self.seed), self.firsts_in(context.lane)
        phase = int(self.phase_of(draw, context.lane))
        shifts = context.op(self).memo.setdefault((entropy, pass_key), [0])
        while len(shifts) <= phase:
            old, new = (
                strata.counts_before(firsts[len(shifts) - 1], entropy, pass_key)
                for strata in self._strata[len(shifts) - 1 : len(shifts) + 1]
            )
            shifts.append(shifts[-1] + old - new)
        if len(memo := context.op(self).memo) > _PASSES_KEPT:
            memo.clear()
        counts: Indices = self._strata[phase].counts_before(draw, entropy, pass_key) + shifts[phase]
        return counts

    def get(self, request: Request, context: Context) -> Chunk:
        values, entropy = np.empty(len(request.indices), np.int64), context.entropy(self, self.seed)
        phases = self.phase_of(request.indices, context.lane)
        for pass_key, rows in request.by_pass():
            for phase in np.unique(phases[rows]).tolist():
                here = rows[phases[rows] == phase]
                values[here] = self._strata[phase].choices(request.indices[here], entropy, pass_key)
        return Chunk(Dense(values, SCALARS), request.keys(context), request.indices)


class ChoiceTable:
    """One process's copy of an indexed choice stream, in one pass."""

    def __init__(self, owner: Node, choices: Node, count: int, pass_key: int) -> None:
        self._owner, self._choices, self._count, self._pass_key = owner, choices, count, pass_key
        self._prefixes = [np.zeros(count, np.int64)]
        self._latest: tuple[int, Indices, Indices, dict[int, Failure]] | None = None

    def counts_before(self, stratum: int, context: Context) -> Indices:
        if isinstance(self._choices, WeightedChoices):
            return self._choices.counts_before(stratum * STRATUM, context, self._pass_key)
        while len(self._prefixes) <= stratum:
            choices, _, _ = self._stratum(len(self._prefixes) - 1, context)
            counts = np.bincount(choices, minlength=self._count)[: self._count]
            self._prefixes.append(self._prefixes[-1] + counts)
        return self._prefixes[stratum]

    def counts_at(self, ordinal: int, context: Context) -> Indices:
        stratum, offset = divmod(ordinal, STRATUM)
        within = np.bincount(self._stratum(stratum, context)[0][:offset], minlength=self._count)
        return self.counts_before(stratum, context) + within[: self._count]

    def _stratum(
        self, stratum: int, context: Context
    ) -> tuple[Indices, Indices, dict[int, Failure]]:
        if self._latest is None or self._latest[0] != stratum:
            before = np.append(self.counts_before(stratum, context), 0)
            stop = min((stratum + 1) * STRATUM, limit_of(self._choices.cardinality))
            chunk = context.fetch(
                self._choices, Request(np.arange(stratum * STRATUM, stop), self._pass_key)
            )
            choices, failures = as_choices(self._owner, context, chunk, self._count)
            self._latest = (
                stratum,
                choices,
                before[choices] + occurrences(choices, self._count),
                failures,
            )
        return self._latest[1:]

    def look_up(
        self, ordinals: Indices, context: Context
    ) -> tuple[Indices, Indices, dict[int, Failure]]:
        """For these draws: the input chosen, the index into it, and any failures."""
        choices, offsets = np.empty_like(ordinals), np.empty_like(ordinals)
        failures = {}
        strata, within = np.divmod(ordinals, STRATUM)
        for stratum in np.unique(strata).tolist():
            rows = np.flatnonzero(strata == stratum)
            all_choices, all_offsets, bad = self._stratum(stratum, context)
            choices[rows], offsets[rows] = all_choices[within[rows]], all_offsets[within[rows]]
            for row in rows[choices[rows] == self._count].tolist():
                failures[row] = bad[int(within[row])]
        return choices, offsets, failures

    def element_numbers(self, ordinals: Indices, lengths: Indices, context: Context) -> Indices:
        """How many elements come before these draws, given the inputs' lengths and one for failures."""
        numbers = np.empty_like(ordinals)
        strata, within = np.divmod(ordinals, STRATUM)
        for stratum in np.unique(strata).tolist():
            choices, offsets, _ = self._stratum(stratum, context)
            before = np.minimum(self.counts_before(stratum, context), lengths[:-1]).sum()
            made = np.cumsum(offsets < lengths[choices]) - 1
            numbers[strata == stratum] = before + made[within[strata == stratum]]
        return numbers
