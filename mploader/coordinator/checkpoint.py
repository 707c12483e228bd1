"""The saved form of a loader's position."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader.core.errors import CheckpointError
from mploader.core.node import Node
from mploader.core.trail import Position

FORMAT = 1
_OUTLINE_CHARACTERS = 400
_FIELDS = ("fingerprint", "outline", "seed", "epoch", "position")


def _hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else str(value)


def _identify(root: Node) -> tuple[str, str]:
    """A hash of all that decides the pipeline's order, and an outline of it for people.

    Functions and names are left out: users may fix and rename them between runs.
    """
    hashes: dict[Node, str] = {}
    outline = []
    for node in root.walk():
        parts = [hashes[part] for part in node.parts]
        hashes[node] = (
            _hash([node.kind, node.parameters(), parts]) if node.affects_output else parts[0]
        )
        if node.affects_output:
            outline.append(f"{node.kind}({node.describe_parameters()})")
    text = " > ".join(outline)
    if len(text) > _OUTLINE_CHARACTERS:
        text = f"{text[: _OUTLINE_CHARACTERS // 2]} ... {text[-_OUTLINE_CHARACTERS // 2 :]}"
    return hashes[root], text


class Checkpoints:
    """Writes and reads the states of one pipeline."""

    def __init__(self, root: Node, seed: int) -> None:
        self._fingerprint, self._outline = _identify(root)
        self._seed = seed

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        # The seed is text, because many JSON readers round integers past 2**53.
        values = self._fingerprint, self._outline, str(self._seed), epoch, position
        return seal(dict(zip(_FIELDS, values, strict=True)))

    def load(self, state: Any) -> tuple[int, Position]:
        """The epoch and the position in it."""
        fields = unseal(state, _FIELDS)
        if fields["fingerprint"] != self._fingerprint:
            hint = "\nThey look alike, so compare their data." * (
                fields["outline"] == self._outline
            )
            raise CheckpointError(
                "the state is from a different pipeline, or its files have changed.\n"
                f"  saved: {fields['outline']}\n  now:   {self._outline}{hint}"
            )
        if fields["seed"] != str(self._seed):
            raise CheckpointError(
                f"the state is from a loader with a different seed: pass seed={fields['seed']} "
                f"instead of {self._seed}"
            )
        return fields["epoch"], fields["position"]


def seal(fields: dict[str, Any]) -> dict[str, Any]:
    """A state: a copy of the fields, with the format and a checksum."""
    state: dict[str, Any] = json.loads(json.dumps({"format": FORMAT} | fields))
    return state | {"checksum": _hash(state)}


def unseal(state: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a state that is whole and of a format that we can read."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise CheckpointError("the state is damaged, or did not come from a loader's state_dict()")
    if state["format"] > FORMAT:
        raise CheckpointError(
            f"the state has the newer format {state['format']}, and this mploader reads up to "
            f"{FORMAT}; upgrade mploader"
        )
    fields = {name: value for name, value in state.items() if name != "checksum"}
    if _hash(fields) != state.get("checksum"):
        raise CheckpointError("the state is damaged: its checksum does not match its content")
    if set(fields) != {"format", *names}:
        raise CheckpointError("the state is from a different kind of loader")
    return {name: json.loads(json.dumps(fields[name])) for name in names}
