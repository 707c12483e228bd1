"""What `torch.distributed.checkpoint` has stored, and what its `load` is about to read.

It loads just the keys that a fresh `state_dict()` has, and tells that method nothing. So to open a
state with other keys, or to say why one cannot be opened, we look at the checkpoint ourselves.
"""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mploader.errors import CheckpointError
from mploader.torch import internals


class Stored(NamedTuple):
    layouts: list[dict[str, Any]]
    """Nested like the states that were saved, with None for each value."""
    writers: int
    """How many ranks, at least, saved the checkpoint."""

    @property
    def only_layout(self) -> dict[str, Any] | None:
        """Nothing says which of several, in an object that holds more than one loader, is whose."""
        first = self.layouts[0]
        return first if all(each == first for each in self.layouts) else None


def being_loaded(keys: set[str]) -> Stored | None:
    """The states with just these keys, in the entry that a caller up the stack is loading, if any."""
    if (found := internals.checkpoint_being_loaded()) is None:
        return None
    paths, writers = found
    layouts = _having(keys, _nested(dict.fromkeys(paths)))
    return Stored(layouts, writers) if layouts else None


def read_dicts(folder: str, kinds: Sequence[set[str]]) -> Any:
    """The part of a checkpoint that is in dicts with all the keys of some kind. No tensor is read."""
    from torch.distributed import checkpoint

    try:
        metadata = checkpoint.FileSystemReader(folder).read_metadata()
        paths = {
            name: path
            for name, path in (metadata.planner_data or {}).items()
            if isinstance(metadata.state_dict_metadata.get(name), checkpoint.BytesStorageMetadata)
        }
        keys = defaultdict(set)
        for path in paths.values():
            for depth, key in enumerate(path):
                keys[path[:depth]].add(key)
        homes = {home for home, own in keys.items() if any(own >= kind for kind in kinds)}
        values = {
            name: None
            for name, path in paths.items()
            if any(path[:depth] in homes for depth in range(len(path)))
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            checkpoint.load(values, storage_reader=checkpoint.FileSystemReader(folder))
    except checkpoint.CheckpointException as error:
        (cause, _), *_ = error.failures.values()
        raise CheckpointError(f"cannot read the checkpoint {folder}: {cause}") from None
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read the checkpoint {folder}: {error}") from None
    return _nested({paths[name]: value for name, value in values.items()})


class _Branch(dict[Any, Any]):
    """Tells a level of the paths from a stored value."""


def _nested(values: Mapping[tuple[Any, ...], Any]) -> Any:
    tree = _Branch()
    for path in sorted(values, key=len):
        node = tree
        for parent in path[:-1]:
            node[parent] = node.get(parent) or _Branch()
            node = node[parent]
        node[path[-1]] = values[path]
    return _with_lists(tree)


def _with_lists(node: Any) -> Any:
    if not (isinstance(node, _Branch) and node):
        return node
    if all(type(key) is int for key in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {key: _with_lists(value) for key, value in node.items()}


def _having(keys: set[str], node: Any) -> list[dict[str, Any]]:
    if not isinstance(node, dict):
        return []
    if node.keys() == keys:
        return [node]
    return [layout for value in node.values() for layout in _having(keys, value)]
