"""The states of a `Loader`.

In format 1, `position` is the pipeline's. In format 2 it is a list of that, the evidence of each
source, and hashes of the ops if the outline is too long to show them all.
"""

from typing import Any

from mploader.determinism import checkpoint
from mploader.errors import CheckpointError
from mploader.graph.fingerprint import PipelineIdentity, check_evidence, check_position
from mploader.graph.node import Node
from mploader.graph.position_shapes import COUNT, anything, fits
from mploader.graph.positions import Position

_FIELDS = ("fingerprint", "outline", "seed", "epoch", "position")


class Checkpoints:
    """Writes and reads the states of one pipeline."""

    def __init__(self, root: Node, seed: int) -> None:
        self._root, self._identity = root, PipelineIdentity(root)
        # The seed is text, because many JSON readers round integers past 2**53.
        self._seed = str(seed)

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        own = self._identity
        values = (
            own.fingerprint,
            own.outline,
            self._seed,
            epoch,
            [position, own.evidence, own.op_hashes],
        )
        return checkpoint.seal(dict(zip(_FIELDS, values, strict=True)))

    def load(self, state: Any) -> tuple[int, Position]:
        """The epoch and the position in it."""
        fields = checkpoint.unseal(state, _FIELDS)
        position, evidence, op_hashes = fields["position"], None, ""
        well_formed = fields["format"] == 1 or fits(position, [anything] * 3)
        if not (well_formed and fits(fields["epoch"], COUNT)):
            raise CheckpointError("the state is damaged: its epoch or its position is not one")
        if fields["format"] > 1:
            position, evidence, op_hashes = position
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
        check_position(self._root, position)
        return fields["epoch"], position
