"""The states of a `Loader`.

A state's `position` is a list of the pipeline's position, the content hash of each source, and hashes
of the ops if the outline is too long to show them all. Where weights change, those hashes are in a list
with the schedules (see `checkpoint/changed_weights.py`). With `remainder="pad"`, the position before
the latest element comes last.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mploader.checkpoint import envelope, old_formats
from mploader.checkpoint.changed_batch_size import Resizing, resizing
from mploader.checkpoint.changed_weights import draws_made, first_differences, schedules_of
from mploader.checkpoint.fingerprint import PipelineIdentity, check_content_hashes, check_position
from mploader.checkpoint.outline import Difference, Outline
from mploader.checkpoint.position_shapes import COUNT, fits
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

_FIELDS = ("fingerprint", "outline", "seed", "epoch", "position")
_FIELDS_WITH_LANES = ("fingerprint", "outline", "seed", "lanes", "position")


LANE_KEY = "lane "
"""A state with lanes has a key with this prefix for each, and no `epoch`. See `checkpoint/lane_states.py`."""


class Checked(NamedTuple):
    """What a state of this pipeline holds, apart from its epoch and its lanes."""

    position: Position
    earlier: list[Position]
    differences: list[tuple[Mix, int]]
    """The mixtures whose schedules have changed, each with the first draw that has."""
    resizing: Resizing | None


def split_lanes(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checked fields that all ranks share, and the entries of the lanes."""
    keys = state if isinstance(state, Mapping) else ()
    lanes = {key: state[key] for key in keys if str(key).startswith(LANE_KEY)}
    if not lanes:
        return envelope.unseal(state, _FIELDS), {}
    shared = {key: value for key, value in state.items() if key not in lanes}
    return envelope.unseal(shared, _FIELDS_WITH_LANES), lanes


def _reached(mix: Mix, first: int, made: str, start: str) -> CheckpointError:
    return CheckpointError(
        f"the weights or the datasets of {printable(mix.label)} differ from draw {first} on, and the "
        f"state has made {made} draws; keep the schedule as it was up to there, and change it from {start}"
    )


def _other_pipeline(difference: Difference) -> CheckpointError:
    text = f"the state is from a different pipeline, or its files have changed: {difference.text}"
    if any(op.kind == WeightedChoices.kind for op in difference.ops):
        text += ". To change weights, give a schedule: {0: the old ones, a later draw: the new}"
    return CheckpointError(text)


def check_fits(root: Node, position: Position, differences: list[tuple[Mix, int]]) -> None:
    if differences and not fits(position, root):  # It is inside a dataset that is no longer there.
        raise _reached(*differences[0], "more", "a later draw")
    check_position(root, position)


class Checkpoints:
    """Writes and reads the states of one pipeline. With `fills`, its positions are `FillerPosition`."""

    compares_files = True

    def __init__(self, root: Node, seed: int, fills: bool) -> None:
        self._root, self._identity, self._fills = root, PipelineIdentity(root), fills
        # The seed is text, because many JSON readers round integers past 2**53.
        self._seed, self._schedules = str(seed), schedules_of(root)

    @property
    def fingerprint(self) -> str:
        return self._identity.fingerprint

    def _unwrap(self, position: Position) -> FillerPosition:
        return position if isinstance(position, FillerPosition) else FillerPosition(position, ())

    def _wrap(self, position: Position, earlier: Sequence[Position]) -> Position:
        return FillerPosition(position, tuple(earlier)) if self._fills else position

    def _seal(self, position: Position, earlier: Sequence[Position], **rest: int) -> dict[str, Any]:
        own = self._identity
        identity = {"fingerprint": own.fingerprint, "outline": own.outline, "seed": self._seed}
        ops: Any = own.op_hashes
        if any(schedule.changes for schedule in self._schedules):
            ops = [ops, [schedule.saved() for schedule in self._schedules]]
        whole = [position, own.content_hashes, ops, *earlier]
        return envelope.seal(identity | rest | {"position": whole})

    def _check(self, fields: dict[str, Any]) -> Checked:
        """Raises unless the fields are of this pipeline, seed and data."""
        body = old_formats.state_body(fields)
        if not (type(body) is list and len(body) in (3, 4)):
            raise CheckpointError(
                "the state is damaged: its position does not have a state's parts"
            )
        position, content_hashes, op_hashes, *earlier = body
        schedules = resized = None
        if type(op_hashes) is list and len(op_hashes) == 2:
            op_hashes, schedules = op_hashes
        if fields["fingerprint"] != self._identity.fingerprint:
            outline = Outline.read(str(fields["outline"]), str(op_hashes))
            if (resized := resizing(self._root, fields["fingerprint"], outline)) is None:
                raise _other_pipeline(outline.difference(self._identity.ops))
        if fields["seed"] != self._seed:
            raise CheckpointError(
                f"the state is from a loader with a different seed: pass seed={fields['seed']} "
                f"instead of {self._seed}"
            )
        if content_hashes is not None and self.compares_files:
            check_content_hashes(self._identity.content_hashes, content_hashes)
        return Checked(position, earlier, first_differences(self._schedules, schedules), resized)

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

    def load(self, state: Any) -> tuple[int, Position]:
        """The epoch and the position in it."""
        fields, _ = split_lanes(state)
        position, earlier, differences, resized = self._check(fields)
        if not fits(fields.get("epoch"), COUNT):
            raise CheckpointError("the state is damaged: its epoch is not a count")
        for each in (position, *earlier):
            check_fits(self._root, each, differences)
        if resized is not None:
            position, earlier = resized.position(position), []
        self._check_unreached(differences, fields["epoch"], self._root, {ONLY_LANE: position})
        return fields["epoch"], self._wrap(position, earlier)
