"""The states of a `Loader`. `checkpoint/fields.py` has what they hold."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from mploader.checkpoint import envelope
from mploader.checkpoint.changed_batch_size import Resizing, resizing
from mploader.checkpoint.changed_weights import draws_made, first_differences, schedules_of
from mploader.checkpoint.commits import commits_of
from mploader.checkpoint.differences import Change, changes_from, summary
from mploader.checkpoint.fields import SavedState, SharedFields, written_fields
from mploader.checkpoint.fingerprint import (
    ContentHash,
    PipelineIdentity,
    check_content_hashes,
    check_position,
)
from mploader.checkpoint.outline import written
from mploader.checkpoint.position_shapes import fits
from mploader.checkpoint.replay.attempts import (
    Attempts,
    Option,
    attempts_at,
    options_from,
    passed_over,
)
from mploader.checkpoint.replay.changed_ops import UNRECORDED, CannotContinue, Translation
from mploader.checkpoint.replay.record import Loss, total
from mploader.checkpoint.replay.sources import read_sources, written_sources
from mploader.errors import CheckpointError
from mploader.graph.context import Context, Execution
from mploader.graph.lane import ONLY_LANE, Lane
from mploader.graph.node import Node, walk
from mploader.graph.numbering import number_ops
from mploader.graph.positions import Position
from mploader.ops.mix.by_size import SizedMix
from mploader.ops.mix.mixture import Mix
from mploader.ops.mix.weights import Weights
from mploader.plan.nodes.remainder import FillerPosition
from mploader.plan.rank_sharding import Share
from mploader.terminal import printable


class Tolerance(Enum):
    """What may differ from the run that saved a state."""

    NOTHING = "a resume is exact, or refused"
    FUNCTIONS = "it is exact unless a replay differs, and then goes on without that"
    OPS = "it goes on after what each source had given"


class Checked(NamedTuple):
    """How this pipeline differs from a state's, in the ways that a resume allows."""

    differences: list[tuple[Mix, int]]
    """The mixtures whose schedules have changed, each with the first draw that has."""
    resizing: Resizing | None
    tolerance: Tolerance
    translation: Translation | None = None
    changes: Sequence[Change] = ()


class Start(NamedTuple):
    """Where a state has one lane, or else the whole pipeline."""

    position: Position
    may_differ: bool


def _unit_of(mix: Mix) -> str:
    """What the keys of its schedule count."""
    return "size" if isinstance(mix, SizedMix) else "draw"


def _reached(mix: Mix, first: int, made: int | None = None, advice: str = "") -> CheckpointError:
    unit, count = _unit_of(mix), "more" if made is None else made
    done = f"made {count} draws" if unit == "draw" else f"come to size {made or 'beyond that'}"
    start = f"a later {unit}" if made is None else f"{unit} {made} or later"
    return CheckpointError(
        f"the weights or the datasets of {printable(mix.label)} differ from {unit} {first} on, and the "
        f"state has {done}; keep the schedule as it was up to there, and change it from {start}{advice}"
    )


def _for_other_lanes(held: int, count: int, unit: str) -> str:
    if held == count:
        return ""
    return (
        f". That counts only the {held:,} of the {count:,} lanes that this rank was given, and others "
        f"may be further on. For a {unit} that all ranks accept, take the largest that any of them names, "
        "or load the whole checkpoint into one Loader with world_size=1, whose error names it"
    )


def other_pipeline(changes: Sequence[Change], advice: str) -> CheckpointError:
    if of_files := [change for change in changes if change.of_files]:
        return CheckpointError(
            f"the files have changed since the state was saved: {summary(of_files)}. Resume on the "
            "files that the state was saved with"
        )
    text = summary(changes) or "it lists the same ops, but they are joined or set in another way"
    if any(isinstance(change.node, Weights) for change in changes):
        text += (
            ". To change weights, give a schedule in their place, at this and every later resume: "
            "{0: old_weights, N: new_weights}, where N is the draw or size from which the new ones "
            "apply. If you pass 1 as N, the error names the earliest N that will do"
        )
    return CheckpointError(f"the state is from a different pipeline: {text}{advice}")


def _cannot_continue(changes: Sequence[Change], reason: object) -> CheckpointError:
    return other_pipeline(changes, f'. on_change="continue" cannot go on from it, since {reason}')


def _check_fits(root: Node, position: Position, differences: list[tuple[Mix, int]]) -> None:
    if differences and not fits(position, root):  # It is inside a dataset that is no longer there.
        raise _reached(*differences[0])
    check_position(root, position)


class Checkpoints:
    """Writes and reads the states of one pipeline, which already goes by `rules`.

    If `share` fills, its positions are `FillerPosition`.
    """

    compares_files = True
    _warned_of: tuple[int, Mapping[Lane, Start]] | None = None

    def __init__(
        self, root: Node, seed: int, rules: int, share: Share, content_hashes: Sequence[ContentHash]
    ) -> None:
        self._content_hashes, self._world_size = content_hashes, share.world_size
        self._root, self._identity, self._fills = root, PipelineIdentity(root), share.fills
        self._rules, self._outline = rules, written(self._identity.ops)
        self._commits = commits_of(root)
        # The seed is text, because many JSON readers round integers past 2**53.
        self._seed, self._schedules = str(seed), schedules_of(root)

    @property
    def fingerprint(self) -> str:
        return self._identity.fingerprint

    @property
    def _body(self) -> Node:
        """The node whose positions a state holds."""
        return self._root

    @cached_property
    def _for_other_ops(self) -> dict[str, Any]:
        keeps = any(node.place is not None for node in walk(self._root))
        return {"sources": written_sources(self._root, self._body), "keeps_places": keeps}

    def _unwrap(self, position: Position) -> FillerPosition:
        return position if isinstance(position, FillerPosition) else FillerPosition(position, ())

    def _wrap(self, position: Position, earlier: Sequence[Position]) -> Position:
        return FillerPosition(position, tuple(earlier)) if self._fills else position

    def is_inside(self, position: Position) -> bool:
        """Whether it is past the start of its epoch."""
        return bool(self._unwrap(position).position)

    def _seal(
        self, position: Position, earlier: Sequence[Position], mixed: Any = None, **rest: int
    ) -> dict[str, Any]:
        own = self._identity
        changes = any(schedule.changes for schedule in self._schedules)
        fields = SharedFields(
            rules=self._rules,
            position=position,
            earlier=list(earlier),
            content_hashes=self._content_hashes,
            schedules=[schedule.saved() for schedule in self._schedules] if changes else None,
            may_differ=type(position) is Attempts,
            mixed=mixed,
            world_size=self._world_size,
            commits=self._commits,
            **self._for_other_ops,
        )
        identity = {"fingerprint": own.fingerprint, "outline": self._outline, "seed": self._seed}
        return envelope.seal(identity | rest | {"position": written_fields(fields)})

    def _context(self, epoch: int) -> Context:
        return Context.of_epoch(int(self._seed), epoch, number_ops(self._root), Execution())

    def _translation(self, state: SavedState, changes: Sequence[Change]) -> Translation:
        """Raises unless the state has the same sources, and says how far it had read them."""
        if (sources := read_sources(state.fields.sources)) is None:
            raise _cannot_continue(changes, UNRECORDED)
        shares_out = self._body is not self._root and not state.lanes
        if bool(state.lanes) and self._body is self._root:
            raise _cannot_continue(changes, "the state is of a stream in lanes, and this is none")
        translation = Translation(sources.map, self._body, shares_out)
        try:
            translation(None, self._context(0))
        except CannotContinue as error:
            raise _cannot_continue(changes, error) from None
        return translation

    def _advice(self, state: SavedState) -> str:
        try:
            self._translation(state, ())
        except CheckpointError:
            return ""
        return '. To go on after the last record read, pass on_change="continue"'

    def _check(self, state: SavedState, tolerance: Tolerance) -> Checked:
        """Raises unless the state is of this pipeline, seed and data."""
        fields, resized, translation, changes = state.fields, None, None, list[Change]()
        is_other = state.fingerprint != self._identity.fingerprint
        if tolerance is Tolerance.OPS and (is_other or fields.sources is not None):
            changes = changes_from(state.ops(self._identity.ops), self._root)
            translation = self._translation(state, changes)
        elif is_other:
            ops = state.ops(self._identity.ops)
            if (resized := resizing(self._root, state.fingerprint, ops)) is None:
                raise other_pipeline(changes_from(ops, self._root), self._advice(state))
        if state.seed != self._seed:
            raise CheckpointError(
                f"the state is from a loader with a different seed: pass seed={state.seed} "
                f"instead of {self._seed}"
            )
        if fields.content_hashes is not None and self.compares_files:
            check_content_hashes(self._content_hashes, fields.content_hashes)
        differences = first_differences(self._schedules, fields.schedules, translation is not None)
        return Checked(differences, resized, tolerance, translation, changes)

    def _starts(
        self,
        checked: Checked,
        epoch: int,
        saved: Mapping[Lane, Start],
        others: Iterable[tuple[Lane, Start]] = (),
    ) -> dict[Lane, Position]:
        """Where each lane goes on, or else the whole pipeline as the only one.

        `others` are the lanes of other ranks that the state has. Only a refusal goes through them.
        """
        context = self._context(epoch)
        options = {n: self._options(checked, each, context.in_lane(n)) for n, each in saved.items()}
        for mix, first in checked.differences:
            if (made := self._draws(checked, mix, first, options, context)) > first:
                rest = {n: self._options(checked, each, context.in_lane(n)) for n, each in others}
                made = max(made, self._draws(checked, mix, made, rest, context))
                held, count = len(options) + len(rest), next(iter(options)).total
                raise _reached(mix, first, made, _for_other_lanes(held, count, _unit_of(mix)))
        # Trainers load one state twice.
        if checked.translation is not None and self._warned_of != (epoch, saved):
            self._warned_of = epoch, saved
            named = f" ({summary(checked.changes)})" if checked.changes else ""
            cause, loss = (
                f"the ops differ from the state's{named}",
                total(o[0][1] for o in options.values()),
            )
            warnings.warn(passed_over(cause, loss, self._body is not self._root), stacklevel=6)
        return {lane: attempts_at(own) for lane, own in options.items()}

    def _draws(
        self,
        checked: Checked,
        mix: Mix,
        enough: int,
        options: Mapping[Lane, list[Option]],
        context: Context,
    ) -> int:
        is_moved = checked.translation is not None
        counts = (
            draws_made(mix, self._body, own[0][0], context.in_lane(lane), enough, is_moved)
            for lane, own in options.items()
        )
        return max(counts, default=0)

    def _options(self, checked: Checked, start: Start, context: Context) -> list[Option]:
        position = start.position
        if checked.translation is None:
            _check_fits(self._body, position, checked.differences)
            position = position if checked.resizing is None else checked.resizing.position(position)
            is_exact = checked.tolerance is Tolerance.NOTHING and not start.may_differ
            options = [(position, Loss())] if is_exact else options_from(position)
        else:
            options, saved = [], options_from(position)
            for each, loss in saved[1:] or saved:
                try:
                    moved, further = checked.translation(each, context)
                except CannotContinue as error:
                    raise _cannot_continue(checked.changes, error) from None
                options.append((moved, total([loss, further])))
        for each, _ in options:
            check_position(self._body, each)
        return options

    def save(self, epoch: int, position: Position, mixed: Mapping[int, Any] = {}) -> dict[str, Any]:
        """`mixed` has what mixtures gave in earlier epochs, by lane."""
        return self._seal(*self._unwrap(position), mixed.get(0), epoch=epoch)

    def mixed_in(self, state: SavedState) -> dict[int, Any]:
        """As it was given to `save`."""
        return {0: state.fields.mixed or ()}

    def load(self, state: SavedState, tolerance: Tolerance) -> tuple[int, Position]:
        """The epoch and the position in it."""
        checked = self._check(state, tolerance)
        if state.lanes:
            raise CheckpointError("the state is damaged: it has lanes, and its pipeline has none")
        epoch, is_alike = state.shared["epoch"], not (checked.resizing or checked.translation)
        earlier = state.fields.earlier if is_alike else []
        for each in earlier:
            _check_fits(self._root, each, checked.differences)
        start = Start(state.fields.position, state.fields.may_differ)
        starts = self._starts(checked, epoch, {ONLY_LANE: start})
        return epoch, self._wrap(starts[ONLY_LANE], earlier)
