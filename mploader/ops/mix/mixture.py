"""`choose_from_datasets` and `sample_from_datasets`."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np

from mploader.checkpoint.position_shapes import COUNT, list_of
from mploader.checkpoint.replay.checks import first_refusal
from mploader.data.columns.types import Dense, Indices, Rows
from mploader.data.elements.spec import Spec, common
from mploader.graph import (
    Chunk,
    Chunks,
    Context,
    Failure,
    Position,
    Reader,
    Request,
    Started,
    positions,
    then,
)
from mploader.graph.chunk import merge
from mploader.graph.cursor import Reading
from mploader.graph.kernel import Kernel, Last
from mploader.graph.lane import ONLY_LANE, Lane
from mploader.graph.look_ahead import finished
from mploader.graph.measuring.chunk_sizing import STEP_SECONDS, seconds_for_inputs
from mploader.graph.node import (
    INFINITE,
    Indexed,
    LaneSharder,
    Node,
    SpecOf,
    Stream,
    Traits,
    known_spec,
    limit_of,
    with_inputs,
)
from mploader.graph.positions import Positions
from mploader.ops.mix.choices import ChoiceTable, WeightedChoices, as_choices
from mploader.ops.mix.inputs import Inputs, rows_by_input, step_clock
from mploader.ops.mix.weights import Weights
from mploader.sources.memory.range import Range

_PASSES_KEPT = 4
_TITLES = "choice numbers", "choices, replicated on every split"


def mix_of(datasets: Sequence[Node], choices: Node, stop_on_empty: bool, name: str | None) -> "Mix":
    spec = known_spec(choices)
    integer = isinstance(spec, Spec) and not spec.shape and _is_integer(spec.dtype)
    if spec is not None and not integer:
        raise TypeError(f"choice_dataset must hold integer scalars, but its elements are {spec}")
    late = len(datasets) - len(choices.weights) if isinstance(choices, WeightedChoices) else 0
    replicated = all(node.indexed for node in (*datasets, choices))
    if isinstance(choices, WeightedChoices) and choices.later:
        choices = dataclasses.replace(choices, per_lane=not replicated)
    if replicated:
        inputs = (Range(count=choices.cardinality, name="choice numbers"), choices, *datasets)
        endless = all(node.cardinality == INFINITE for node in datasets)
        op = EndlessMix if endless else FiniteMix
        return op(inputs=inputs, stop_on_empty=stop_on_empty, late=late, name=name)
    return StreamMix(inputs=(choices, *datasets), stop_on_empty=stop_on_empty, late=late, name=name)


def still_drawn(choices: Node, count: int, draw: int, lane: Lane) -> Sequence[int]:
    """Those of `count` datasets that this draw or a later one may choose."""
    if isinstance(choices, WeightedChoices) and choices.later:
        return choices.still_drawn(draw, lane)
    return range(count)


def draws_and_missed(choices: Node, position: Position) -> tuple[Position, list[int]]:
    """Parts the position of a `StreamMix` in its choices."""
    if isinstance(choices, WeightedChoices) and type(position) is list:
        return position[0], position[1]
    return position, []


def _is_integer(dtype: Any) -> bool:
    """For a dtype of NumPy's or of torch's."""
    if isinstance(dtype, np.dtype):
        return dtype.kind in "iu"
    return not (dtype.is_floating_point or dtype.is_complex or dtype is sys.modules["torch"].bool)


def _with_failures(parts: list[Chunk], failures: dict[int, Failure]) -> list[Chunk]:
    """Adds bad choices as one more input to merge in."""
    if failures:
        zeros = np.zeros(len(failures), np.int64)
        column = Rows([failures[row] for row in sorted(failures)])
        parts.append(Chunk(column, zeros.view(np.uint64), zeros, failed=True))
    return parts


class Mix(Node):
    kind = "choose_from_datasets"
    shown = ("stop_on_empty",)

    stop_on_empty: bool
    late: int = 0
    """How many of its datasets, the last ones, start at weight 0."""

    @property
    def early_inputs(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.inputs) - self.late]

    @cached_property
    def datasets(self) -> tuple[Node, ...]:
        return self.inputs[1:]

    @property
    def choices(self) -> Node:
        return self.inputs[-len(self.datasets) - 1]

    @property
    def weights(self) -> Weights | None:
        """None if the user makes the choices."""
        return self.choices if isinstance(self.choices, Weights) else None


class ReplicatedMix(Mix):
    """Over indexed inputs. The first has the numbers of the choices, and the second the choices.

    Whoever runs it works out from its own copy of the choices where each input stands.
    """

    @cached_property
    def traits(self) -> Traits:
        return Traits(costly=True, spread=len(self.datasets))

    @cached_property
    def datasets(self) -> tuple[Node, ...]:
        return self.inputs[2:]

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.datasets])

    def title_of_input(self, number: int) -> str:
        return _TITLES[number] if number < 2 else f"dataset {number - 2}"

    def _table(self, context: Context, pass_key: int) -> ChoiceTable:
        memo, key = context.op(self).memo, (context.seed, context.branch, pass_key)
        if key not in memo:
            if len(memo) >= _PASSES_KEPT:
                del memo[next(iter(memo))]
            memo[key] = ChoiceTable(self, self.inputs[1], len(self.datasets), pass_key)
        table: ChoiceTable = memo[key]
        return table

    def _pick(
        self, request: Request, choices: Indices, failures: dict[int, Failure], context: Context
    ) -> Started:
        datasets = self.datasets
        parts = [
            context.on_branch(index).start(
                datasets[index], request.select(rows, request.indices[rows])
            )
            for index, rows in rows_by_input(choices)
            if index < len(datasets)
        ]
        return then(lambda *chunks: merge(_with_failures([*chunks], failures), choices), *parts)


class EndlessMix(ReplicatedMix, Indexed):
    """No input can run out, so each choice gives an element."""

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality

    def get(self, request: Request, context: Context) -> Started:
        choices, offsets = np.empty_like(request.indices), np.empty_like(request.indices)
        failures = {}
        for pass_key, rows in request.by_pass():
            table = self._table(context, pass_key)
            choices[rows], offsets[rows], bad = table.look_up(request.indices[rows], context)
            failures.update({int(rows[row]): failure for row, failure in bad.items()})
        return self._pick(request.at(offsets), choices, failures, context)


class FiniteMix(ReplicatedMix, Kernel):
    """A kernel on the numbers of the choices. A lane goes through them all, and picks its share."""

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return self

    @cached_property
    def _lengths(self) -> Indices:
        """Those of its datasets, and one for bad choices."""
        return np.array([*(limit_of(node.cardinality) for node in self.datasets), 1 << 62])

    def apply(self, chunk: Chunk, context: Context) -> Chunk | Last:
        assert isinstance(chunk.column, Dense)
        ordinals, table = chunk.column.array, self._table(context, context.pass_key)
        choices, offsets, failures = table.look_up(ordinals, context)
        lengths = self._lengths
        present = offsets < lengths[choices]
        end = self._end(table, ordinals, lengths[:-1], present, context)
        rows = np.flatnonzero(present[:end])
        if context.lane.total > 1 and len(rows):
            numbers = table.element_numbers(ordinals[rows], lengths, context)
            rows = rows[numbers % context.lane.total == context.lane.number]
        failures = {row: failure for row, failure in failures.items() if row in rows}
        picked = self._pick(
            Request(offsets[rows], context.pass_key), choices[rows], failures, context
        )
        picked = finished(picked).at(positions.spanning(chunk.positions, rows, rows))
        return Last(picked) if end < len(chunk) else picked

    def _end(
        self,
        table: ChoiceTable,
        ordinals: Indices,
        lengths: Indices,
        present: Any,
        context: Context,
    ) -> int:
        """The row at which the stream ends, or one past them all."""
        if present.all():
            return len(ordinals)
        if self.stop_on_empty:
            return int(present.argmin())
        spent = table.counts_at(int(ordinals[0]), context) >= lengths
        drawn = still_drawn(self.inputs[1], len(lengths), int(ordinals[0]), ONLY_LANE)
        return 0 if all(spent[index] for index in drawn) else len(ordinals)


class StreamMix(Mix, Stream):
    """Over streams: follows the choices, its first input. Its position lists the inputs' own.

    A position from another schedule may have more or fewer late inputs, none of them read yet. Once
    weighted choices have fallen on an input that has ended, their position is `[draws, how many of
    those each input has missed]`, by which statistics know what it gave.
    """

    def spec(self, of: SpecOf) -> Any:
        return common([of(node) for node in self.inputs[1:]])

    def counts_needed(self, most: int | None) -> list[int | None] | None:
        return [most, *(1 for _ in self.inputs[1:])]

    def rebuilt(self, inputs: tuple[Node, ...]) -> Node:
        if inputs == self.inputs:
            return self
        return mix_of(inputs[1:], inputs[0], self.stop_on_empty, self.name)

    @property
    def never_ends(self) -> bool:
        if self.weights is None:
            return False
        if self.stop_on_empty:
            return all(node.never_ends for node in self.inputs[1:])
        last = zip(self.inputs[1:], self.weights.phases[-1].weights, strict=True)
        return any(node.never_ends for node, weight in last if weight)

    def in_lanes(self, lanes: LaneSharder) -> Node:
        """The choices are whole in every lane."""
        return with_inputs(self, [self.input, *map(lanes.share, self.inputs[1:])])

    def position_shape(self, position: Position) -> Any:
        count = max(len(self.early_inputs), len(position) if type(position) is list else 0)
        shape: list[Any] = [*self.inputs, *[lambda gone: gone is None] * count][:count]
        own = position[0] if type(position) is list and position else None
        if isinstance(self.input, WeightedChoices) and type(own) is list:
            shape[0] = [self.input, list_of(COUNT)]
        return shape

    def stream(self, context: Context, position: Position) -> Chunks:
        starts = [*(position or ()), *[None] * len(self.inputs)]
        each = context.side_by_side(len(self.datasets))
        starts[0], saved = draws_and_missed(self.input, starts[0])
        missed = np.array([*saved, *[0] * len(self.datasets)][: len(self.datasets)])
        with ExitStack() as stack:
            chooser = stack.enter_context(self._choosing(context).read(self.input, starts[0]))
            readers = [
                stack.enter_context(each.on_branch(index).read(node, starts[index + 1]))
                for index, node in enumerate(self.inputs[1:])
            ]
            if refused := (yield from first_refusal(zip(readers, starts[1:], strict=False))):
                yield refused
                return
            inputs = Inputs(readers, context)
            while not all(r.ended for r in readers) and (
                chunk := (yield from _next_choices(chooser, inputs))
            ):
                drawn = still_drawn(self.input, len(readers), chunk.labels.origin(0), context.lane)
                if all(readers[index].ended for index in drawn) and not self.stop_on_empty:
                    return
                choices, failures = as_choices(self, context, chunk, len(readers))
                start = 0
                while start < len(choices):
                    ahead = choices[start : start + inputs.likely]
                    rows, count = yield from inputs.ready(ahead, not self.stop_on_empty)
                    if not count:
                        return
                    bad = {row: each for row, each in failures.items() if 0 <= row - start < count}
                    located = positions.shifted(chunk.positions, start)
                    if (len(rows) < count or missed.any()) and self.weights is not None:
                        absent = np.delete(np.arange(count), rows)
                        located = partial(_with_missed, located, missed, absent, ahead[absent])
                        missed = missed + np.bincount(ahead[absent], minlength=len(missed))
                    yield _follow(inputs, ahead[rows], bad, positions.spanning(located, rows, rows))
                    start += count

    def _choosing(self, context: Context) -> Context:
        """Each lane has all of a user's choices, but weighted draws of its own."""
        if isinstance(self.input, WeightedChoices):
            return context._replace(pass_key=context.of_lane(context.pass_key))
        return context.in_lane(ONLY_LANE)


def _next_choices(chooser: Reader, inputs: Inputs) -> Reading[Chunk]:
    """As many as are wanted, as far as they can be had at once."""
    wanted = inputs.wanted
    deadline = step_clock() + max(STEP_SECONDS, seconds_for_inputs(len(inputs.readers)))
    yield from chooser.fill()
    while chooser.available < wanted and not chooser.drained and step_clock() < deadline:
        if chooser.poll() is not None:
            break
    return chooser.take(wanted)


def _follow(
    inputs: Inputs, choices: Indices, failures: dict[int, Failure], chooser: Positions
) -> Chunk:
    parts, located = inputs.take(choices)
    return merge(_with_failures(parts, failures), choices).at(partial(_position, chooser, located))


def _with_missed(
    draws: Positions, before: Indices, rows: Indices, chosen: Indices, row: int, after: bool
) -> Position:
    """The draws in `rows` have `chosen` inputs that had ended."""
    missed = before + np.bincount(chosen[rows < row], minlength=len(before))
    return [draws(row, after), missed.tolist()] if missed.any() else draws(row, after)


def _position(
    chooser: Positions, inputs: Callable[[int], list[Position]], row: int, after: bool
) -> Position:
    return [chooser(row, after), *inputs(row + after)]
