"""The states of a `Loader`.

In format 1, `position` is the pipeline's. In format 2 it is a list of that, the evidence of each
source, and hashes of the ops if the outline is too long to show them all. With `remainder="pad"`,
the position before the latest element comes last.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mploader.determinism import checkpoint
from mploader.errors import CheckpointError
from mploader.graph.node import Node
from mploader.graph.positions import Position
from mploader.graph.saving.fingerprint import PipelineIdentity, check_evidence, check_position
from mploader.graph.saving.position_shapes import COUNT, fits

_FIELDS = ("fingerprint", "outline", "seed", "epoch", "position")
_FIELDS_WITH_LANES = ("fingerprint", "outline", "seed", "lanes", "position")


LANE_KEY = "lane "
"""A state with lanes has a key of this form for each, and no `epoch`. See `ranks/lane_states.py`."""


class Padded(NamedTuple):
    """The position of a rank that may have to repeat its latest element."""

    position: Position
    earlier: tuple[Position, ...]
    """The position before that element, if it has had one."""


def split_lanes(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checked fields that all ranks share, and the entries of the lanes."""
    keys = (
        [key for key in state if str(key).startswith(LANE_KEY)]
        if isinstance(state, Mapping)
        else []
    )
    if not keys:
        return checkpoint.unseal(state, _FIELDS), {}
    lanes = {key: state[key] for key in keys}
    shared = {key: value for key, value in state.items() if key not in lanes}
    return checkpoint.unseal(shared, _FIELDS_WITH_LANES), lanes


class Checkpoints:
    """Writes and reads the states of one pipeline. With `pads`, its positions are `Padded`."""

    def __init__(self, root: Node, seed: int, pads: bool) -> None:
        self._root, self._identity, self._pads = root, PipelineIdentity(root), pads
        # The seed is text, because many JSON readers round integers past 2**53.
        self._seed = str(seed)

    def _unwrap(self, position: Position) -> Padded:
        return position if isinstance(position, Padded) else Padded(position, ())

    def _wrap(self, position: Position, earlier: Sequence[Position]) -> Position:
        return Padded(position, tuple(earlier)) if self._pads else position

    def _seal(self, position: Position, earlier: Sequence[Position], **rest: int) -> dict[str, Any]:
        own = self._identity
        identity = {"fingerprint": own.fingerprint, "outline": own.outline, "seed": self._seed}
        whole = [position, own.evidence, own.op_hashes, *earlier]
        return checkpoint.seal(identity | rest | {"position": whole})

    def _check(self, fields: dict[str, Any]) -> Padded:
        """Raises unless the fields are of this pipeline, seed and data."""
        position, evidence, op_hashes, earlier = fields["position"], None, "", []
        if fields["format"] > 1:
            if not (type(position) is list and len(position) in (3, 4)):
                raise CheckpointError("the state is damaged: its position is not one")
            position, evidence, op_hashes, *earlier = position
        if fields["fingerprint"] != self._identity.fingerprint:
            difference = self._identity.difference(str(fields["outline"]), str(op_hashes))
            raise CheckpointError(
                f"the state is from a different pipeline, or its files have changed: {difference}"
            )
        if fields["seed"] != self._seed:
            raise CheckpointError(
                f"the state is from a loader with a different seed: pass seed={fields['seed']} "
                f"instead of {self._seed}"
            )
        if evidence is not None:
            check_evidence(self._identity.evidence, evidence)
        return Padded(position, tuple(earlier))

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        return self._seal(*self._unwrap(position), epoch=epoch)

    def load(self, state: Any) -> tuple[int, Position]:
        """The epoch and the position in it."""
        fields, _ = split_lanes(state)
        position, earlier = self._check(fields)
        if not fits(fields.get("epoch"), COUNT):
            raise CheckpointError("the state is damaged: its epoch is not one")
        for each in (position, *earlier):
            check_position(self._root, each)
        return fields["epoch"], self._wrap(position, earlier)
