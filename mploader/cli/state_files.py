"""Finding a loader's state in a JSON file, or in a folder of `torch.distributed.checkpoint`."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

from mploader.checkpoint.fields import SavedState, read_state
from mploader.checkpoint.lane_states import merge_states
from mploader.errors import CheckpointError
from mploader.io.damage import require

_OF_A_LOADER = {"format", "fingerprint", "seed", "position", "checksum"}
_OF_A_DROPIN = {"format", "outline", "generators", "epoch", "checksum"}
_OF_A_PREPARED = {"format", "epoch", "stage", "ranks"}
_KINDS = _OF_A_LOADER, _OF_A_DROPIN, _OF_A_PREPARED
_MOST_NAMED = 6


class JobState(NamedTuple):
    state: SavedState
    world_size: int | None
    """That of the job, if the file tells."""
    is_prepared: bool
    """Whether it came through `mploader.hf.prepare`, which chooses a remainder of its own."""


def read_job_state(path: str) -> JobState:
    key, found = _only_state(path)
    is_prepared = _has(found, _OF_A_PREPARED)
    states = _of_each_rank(found) if is_prepared else found if type(found) is list else [found]
    if _has(states[0], _OF_A_DROPIN):
        raise click.UsageError(
            f"{key} is the state of an mploader.torch.DataLoader, whose sampler decides its ranks; "
            "load it into that loader, and call its trace(steps)"
        )
    parts = list(map(read_state, states))
    state = read_state(merge_states(states)) if len(states) > 1 else parts[0]
    alongside = (part for part in parts if part.shared.get("epoch") == state.shared.get("epoch"))
    if any(part.fields.position != state.fields.position for part in alongside):
        raise CheckpointError("the states are from different steps; give those of one step")
    size = state.fields.world_size
    # Ranks that split one model have the same lanes, and count as one.
    if size is None and (is_prepared or type(found) is list):
        size = len(parts) if sum(len(p.lanes) for p in parts) == len(state.lanes) else None
    return JobState(state, size, is_prepared)


def _only_state(path: str) -> tuple[str, Any]:
    """A state or a list of them, with its `PATH:KEY`."""
    name, _, key = (path, "", "") if os.path.exists(path) else path.rpartition(":")
    if not os.path.exists(name):
        raise click.UsageError(f"there is no file or folder {path}; check the path")
    found = dict(_states_in(_read_folder(name) if os.path.isdir(name) else _read_json(name)))
    if not found:
        raise click.UsageError(
            f"{name} holds no loader's state; save the loader or its state_dict() with the model"
        )
    if key in found:
        return path, found[key]
    if len(found) == 1 and not key:
        return path, next(iter(found.values()))
    keys = sorted(found)
    named = ", ".join(keys[:_MOST_NAMED]) + ", ..." * (len(keys) > _MOST_NAMED)
    if keys == [""]:
        raise click.UsageError(f"{name} is one state, so leave out :{key}")
    problem = f"has no state under {key}" if key else f"holds {len(keys):,} loaders' states"
    raise click.UsageError(
        f"{name} {problem}; choose from {named}, as in --state '{name}:{keys[0]}'"
    )


def _read_json(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise click.UsageError(
            f"cannot read {path} as JSON ({error}); give a file that json.dump has written a state "
            "to, or a folder of torch.distributed.checkpoint"
        ) from None


def _read_folder(path: str) -> Any:
    if not Path(path, ".metadata").is_file():
        others = sorted(Path(path).glob("mploader*.json"))
        advice = f"try --state {others[0]}" if others else "name that of one step, or a JSON file"
        raise click.UsageError(
            f"{path} has no .metadata, so it is no finished folder of torch.distributed.checkpoint; "
            f"{advice}"
        )
    require("torch", "torch", "reading a folder of torch.distributed.checkpoint")
    from mploader.torch.stored_layouts import read_dicts

    return read_dicts(path, _KINDS)


def _has(value: Any, keys: set[str]) -> bool:
    return isinstance(value, dict) and value.keys() >= keys


def _states_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    is_list = type(value) is list and value and all(_has(each, _OF_A_LOADER) for each in value)
    if is_list or any(_has(value, keys) for keys in _KINDS):
        yield ".".join(path), value
    elif isinstance(value, (dict, list)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _states_in(child, (*path, str(key)))


def _of_each_rank(prepared: dict[str, Any]) -> list[Any]:
    with suppress(LookupError, TypeError, ValueError):
        ranks = prepared["ranks"]
        states = ranks if prepared["format"] == 1 else [r["batches"] for r in json.loads(ranks)]
        if type(states) is list and states:
            return states
    raise CheckpointError("the state is damaged: its ranks' states are not whole")
