"""The states that the drop-in's `state_dict` gives.

`torch.distributed.checkpoint` stores each value of a nested dict under its path. It loads only the
paths of a fresh loader's state, and keeps one rank's copy of a path that several have. So here each
field is one string, under the name of its rank. *Plain* states, of format 1, have the same fields as
they are; the drop-in works with those, and trainers store them.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import data

from mploader.checkpoint import envelope
from mploader.errors import CheckpointError
from mploader.terminal import printable
from mploader.torch.generators import samplers
from mploader.torch.group import rank_and_size
from mploader.torch.stored_layouts import being_loaded

_FORMAT, _PLAIN_FORMAT = 3, 1
_FIELDS = ("outline", "generators", "epoch")
_KEYS = {"format", *_FIELDS, "checksum"}
_WITHOUT_GENERATORS = (data.DistributedSampler, data.SequentialSampler, data.BatchSampler)


def plain_state(fields: dict[str, Any]) -> dict[str, Any]:
    return envelope.seal(fields, _PLAIN_FORMAT)


def _own_name() -> str:
    return "rank {} of {}".format(*rank_and_size())


def named_state(plain: dict[str, Any]) -> dict[str, Any]:
    """While a checkpoint is being loaded, the result has the keys that will open that."""
    name = _own_name()
    if (stored := being_loaded(_KEYS)) is not None:
        names = [each for layout in stored.layouts for each in layout["checksum"] or ()]
        if not names and stored.only_layout is not None:
            return stored.only_layout
        if names and name not in names:
            raise _other_ranks(names)
    return {
        "format": _FORMAT,
        "outline": plain["outline"] if rank_and_size()[1] == 1 else {name: plain["outline"]},
        "generators": {name: envelope.as_json(plain["generators"])},
        "epoch": {name: envelope.as_json(plain["epoch"])},
        "checksum": {name: plain["checksum"]},
    }


def _other_ranks(names: Iterable[Any]) -> CheckpointError:
    return CheckpointError(
        f"the DataLoader's state is that of {printable(min(map(str, names)))} and any others of that "
        f"job, and this is {_own_name()}. Its sampler or dataset divides the data between ranks, so "
        "it resumes only on as many. Keep the world size, or leave the loader out of the load to start "
        "an epoch afresh. An mploader.Loader resumes at any world size."
    )


def fields_of(state: Any, loader: Any) -> dict[str, Any]:
    """From a state of either kind, which is checked to be whole."""
    if isinstance(state, Mapping) and isinstance(state.get("checksum"), Mapping):
        state = _own_part(state)
    elif isinstance(state, Mapping) and state.keys() == _KEYS and state["format"] == _PLAIN_FORMAT:
        state = _repaired(dict(state), loader)
    return envelope.unseal(state, _FIELDS)


def _own_part(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A lone part serves any rank, since jobs commonly load on all ranks the state that one saved."""
    if state.get("format") != _FORMAT or not (names := list(state["checksum"])):
        return state
    if (name := names[0] if len(names) == 1 else _own_name()) not in names:
        raise _other_ranks(names)
    try:
        outline = state["outline"]
        return {
            "format": _PLAIN_FORMAT,
            "outline": outline[name] if isinstance(outline, Mapping) else outline,
            "generators": json.loads(state["generators"][name]),
            "epoch": json.loads(state["epoch"][name]),
            "checksum": state["checksum"][name],
        }
    except (LookupError, TypeError, ValueError, RecursionError):
        raise CheckpointError(
            f"the state is damaged: it lacks a part of {printable(name)}"
        ) from None


def _repaired(plain: dict[str, Any], loader: Any) -> dict[str, Any]:
    """`torch.distributed.checkpoint` drops an empty dict of a plain state, and mixes those of ranks."""
    if isinstance(epoch := plain["epoch"], dict) and "pulls" in epoch:
        plain["epoch"] = epoch = {"first": {}} | epoch
    if (stored := being_loaded(_KEYS)) is None or stored.writers == rank_and_size()[1] == 1:
        return plain
    if isinstance(loader.dataset, data.IterableDataset) or not all(
        type(each) in _WITHOUT_GENERATORS for each in samplers(loader)
    ):
        raise CheckpointError(
            "the checkpoint has a DataLoader's state of format 1, of which torch.distributed.checkpoint "
            "kept one copy for all ranks, and this loader's order depends on its own rank's. Leave the "
            "loader out of the load to start an epoch afresh. Or, if all ranks had the same state, "
            "convert the checkpoint with dcp_to_torch_save, and pass its entry to load_state_dict."
        )
    # The sampler's epoch and the count of batches are the same on all ranks. Generators may not be.
    epoch = epoch and epoch | {"start": {}, "first": {}}
    return plain_state({"outline": plain["outline"], "generators": {}, "epoch": epoch})
