"""A state as it is saved: plain JSON data, with its format and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from mploader.errors import CheckpointError

FORMAT = 3


class Deferred(Protocol):
    """A part of a position that costs something to work out, and so waits until it is saved."""

    def resolve(self) -> Any: ...


def short_hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=lambda part: part.resolve())


def seal(fields: dict[str, Any], format: int = FORMAT) -> dict[str, Any]:
    """A state: a copy of the fields, with the format and a checksum."""
    state: dict[str, Any] = json.loads(as_json({"format": format} | fields))
    return state | {"checksum": short_hash(state)}


def unseal(state: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a state that is whole and of a format that we can read."""
    if (
        not isinstance(state, Mapping)
        or type(state.get("format")) is not int
        or state["format"] < 1
    ):
        advice = "; join a list of ranks' states with merge_states" * isinstance(state, list)
        raise CheckpointError(
            f"the state is damaged, or did not come from a loader's state_dict(){advice}"
        )
    if state["format"] > FORMAT:
        raise CheckpointError(
            f"the state has the newer format {state['format']}, and this mploader reads up to "
            f"{FORMAT}; upgrade mploader"
        )
    fields = {name: value for name, value in state.items() if name != "checksum"}
    try:
        whole = short_hash(fields) == str(state.get("checksum"))
        copied: dict[str, Any] = json.loads(json.dumps(fields))
    except (TypeError, ValueError, RecursionError):
        whole = False
    # The drop-in's states have a checksum for each rank.
    if not whole and not isinstance(state.get("checksum"), Mapping):
        raise CheckpointError("the state is damaged: its checksum does not match its content")
    if not whole or set(fields) != {"format", *names}:
        raise CheckpointError("the state is from a different kind of loader")
    return copied
