"""The saved form of a loader's position."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader.errors import CheckpointError

FORMAT = 1
_FIELDS = ("fingerprint", "outline", "seed", "epoch", "position")


def short_hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else str(value)


class Checkpoints:
    """Writes and reads the states of one pipeline."""

    def __init__(self, fingerprint: str, outline: str, seed: int) -> None:
        self._fingerprint, self._outline = fingerprint, outline
        self._seed = seed

    def save(self, epoch: int, position: Any) -> dict[str, Any]:
        # The seed is text, because many JSON readers round integers past 2**53.
        values = self._fingerprint, self._outline, str(self._seed), epoch, position
        return seal(dict(zip(_FIELDS, values, strict=True)))

    def load(self, state: Any) -> tuple[int, Any]:
        """The epoch and the position in it."""
        fields = unseal(state, _FIELDS)
        if fields["fingerprint"] != self._fingerprint:
            alike = fields["outline"] == self._outline
            hint = "\nThey look alike, so compare their data." if alike else ""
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
    return state | {"checksum": short_hash(state)}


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
    if short_hash(fields) != state.get("checksum"):
        raise CheckpointError("the state is damaged: its checksum does not match its content")
    if set(fields) != {"format", *names}:
        raise CheckpointError("the state is from a different kind of loader")
    return {name: json.loads(json.dumps(fields[name])) for name in names}
