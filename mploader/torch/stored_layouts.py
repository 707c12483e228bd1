"""What `torch.distributed.checkpoint.load` is about to read.

It loads just the keys that a fresh `state_dict()` has, and tells that method nothing. So to open a
state with other keys, or to say why one cannot be opened, we look at the checkpoint ourselves.
"""

from typing import Any, NamedTuple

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
    tree: dict[Any, Any] = {}
    for *parents, last in sorted(paths, key=len):
        node = tree
        for parent in parents:
            node[parent] = node.get(parent) or {}
            node = node[parent]
        node[last] = None
    layouts = _having(keys, _with_lists(tree))
    return Stored(layouts, writers) if layouts else None


def _with_lists(node: Any) -> Any:
    if not node:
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
