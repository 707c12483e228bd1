"""The states of a `Loader`. `checkpoint/fields.py` has what they hold."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mploader.checkpoint import envelope
from mploader.checkpoint.changed_batch_size import Resizing, resizing
from mploader.checkpoint.changed_weights import draws_made, first_differences, schedules_of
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
from mploader.errors import CheckpointError
from mploader.graph.context import Context, Execution
from mploader.graph.lane import ONLY_LANE, Lane
from mploader.graph.node import Node
from mploader.graph.numbering import number_ops
from mploader.graph.positions import Position
from mploader.ops.mix.choices import WeightedChoices
from mploader.ops.mix.mixture import Mix
from mploader.plan.nodes.remainder import FillerPosition
from mploader.terminal import printable


class Checked(NamedTuple):
    """How this pipeline differs from a state's, in the ways that a resume allows."""

    differences: list[tuple[Mix, int]]
    """The mixtures whose schedules have changed, each with the first draw that has."""
    resizing: Resizing | None


def _reached(mix: Mix, first: int, made: str, start: str) -> CheckpointError:
    return CheckpointError(
        f"the weights or the datasets of {printable(mix.label)} differ from draw {first} on, and the "
        f"state has made {made} draws; keep the schedule as it was up to there, and change it from {start}"
    )


def other_pipeline(changes: list[Change]) -> CheckpointError:
    if of_files := [change for change in changes if change.of_files]:
        return CheckpointError(
            f"the files have changed since the state was saved: {summary(of_files)}. Resume on the "
            "files that the state was saved with"
        )
    text = summary(changes) or "it lists the same ops, but they are joined or set in another way"
    if any(isinstance(change.node, WeightedChoices) for change in changes):
        text += ". To change weights, give a schedule: {0: the old ones, a later draw: the new}"
    return CheckpointError(f"the state is from a different pipeline: {text}")


def check_fits(root: Node, position: Position, differences: list[tuple[Mix, int]]) -> None:
    if differences and not fits(position, root):  # It is inside a dataset that is no longer there.
        raise _reached(*differences[0], "more", "a later draw")
    check_position(root, position)


class Checkpoints:
    """Writes and reads the states of one pipeline, which already goes by `rules`.

    With `fills`, its positions are `FillerPosition`.
    """

    compares_files = True

    def __init__(
        self, root: Node, seed: int, rules: int, fills: bool, content_hashes: Sequence[ContentHash]
    ) -> None:
        self._content_hashes = content_hashes
        self._root, self._identity, self._fills = root, PipelineIdentity(root), fills
        self._rules, self._outline = rules, written(self._identity.ops)
        # The seed is text, because many JSON readers round integers past 2**53.
        self._seed, self._schedules = str(seed), schedules_of(root)

    @property
    def fingerprint(self) -> str:
        return self._identity.fingerprint

    def _unwrap(self, position: Position) -> FillerPosition:
        return position if isinstance(position, FillerPosition) else FillerPosition(position, ())

    def _wrap(self, position: Position, earlier: Sequence[Position]) -> Position:
        return FillerPosition(position, tuple(earlier)) if self._fills else position

    def is_inside(self, position: Position) -> bool:
        """Whether it is past the start of its epoch."""
        return bool(self._unwrap(position).position)

    def _seal(self, position: Position, earlier: Sequence[Position], **rest: int) -> dict[str, Any]:
        own = self._identity
        changes = any(schedule.changes for schedule in self._schedules)
        fields = SharedFields(
            rules=self._rules,
            position=position,
            earlier=list(earlier),
            content_hashes=self._content_hashes,
            schedules=[schedule.saved() for schedule in self._schedules] if changes else None,
        )
        identity = {"fingerprint": own.fingerprint, "outline": self._outline, "seed": self._seed}
        return envelope.seal(identity | rest | {"position": written_fields(fields)})

    def _check(self, state: SavedState) -> Checked:
        """Raises unless the state is of this pipeline, seed and data."""
        fields, resized = state.fields, None
        if state.fingerprint != self._identity.fingerprint:
            ops = state.ops(self._identity.ops)
            if (resized := resizing(self._root, state.fingerprint, ops)) is None:
                raise other_pipeline(changes_from(ops, self._root))
        if state.seed != self._seed:
            raise CheckpointError(
                f"the state is from a loader with a different seed: pass seed={state.seed} "
                f"instead of {self._seed}"
            )
        if fields.content_hashes is not None and self.compares_files:
            check_content_hashes(self._content_hashes, fields.content_hashes)
        return Checked(first_differences(self._schedules, fields.schedules), resized)

    def _check_unreached(
        self,
        differences: list[tuple[Mix, int]],
        epoch: int,
        body: Node,
        positions: Mapping[Lane, Position],
    ) -> None:
        """`body` is what each of the lanes runs."""
        for mix, first in differences:
            context = Context.of_epoch(int(self._seed), epoch, number_ops(self._root), Execution())
            made = max(
                draws_made(mix, body, position, context.in_lane(lane), first)
                for lane, position in positions.items()
            )
            if made > first:
                raise _reached(mix, first, str(made), f"draw {made} or later")

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        return self._seal(*self._unwrap(position), epoch=epoch)

    def load(self, state: SavedState) -> tuple[int, Position]:
        """The epoch and the position in it."""
        differences, resized = self._check(state)
        if state.lanes:
            raise CheckpointError("the state is damaged: it has lanes, and its pipeline has none")
        epoch, position, earlier = (
            state.shared["epoch"],
            state.fields.position,
            state.fields.earlier,
        )
        for each in (position, *earlier):
            check_fits(self._root, each, differences)
        if resized is not None:
            position, earlier = resized.position(position), []
        self._check_unreached(differences, epoch, self._root, {ONLY_LANE: position})
        return epoch, self._wrap(position, earlier)
