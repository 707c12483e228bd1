"""Positions in the shapes of earlier formats.

A state of any later format may hold them too, if it was saved before that op or lane had moved on.
"""

from typing import Any

from mploader.graph.positions import Position

INNER_TAG = "dataset"
"""It starts a position in an inner dataset, from format 2 on."""


def inner_position(saved: Position, identity: list[Any]) -> list[Any]:
    """A position in an inner dataset. Format 1 has only the dataset's own, without its `identity`."""
    is_tagged = type(saved) is list and len(saved) == 4 and saved[0] == INNER_TAG
    return saved if is_tagged else [INNER_TAG, *identity, saved]


def block_position(saved: list[Any], content_hash: Any) -> list[Any]:
    """A position in a block of a file. Format 1 has only the offset and the file's size."""
    return [*saved, content_hash] if len(saved) == 2 else saved


def unique_position(saved: Position) -> list[Any]:
    """Before format 3 it is only the count of elements, since `unique` always began at the start."""
    return saved if type(saved) is list else [None, saved or 0]
