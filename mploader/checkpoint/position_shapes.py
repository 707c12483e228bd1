"""Checking a saved position against the shape that its op gives positions.

A shape is a node, for any position of that node; a range, for an integer in it; a list of shapes;
or a test. A `Replay` has the shape of the position that it wraps.
"""

from collections.abc import Callable, Iterator
from typing import Any

from mploader.checkpoint.replay.record import replay_in
from mploader.graph.node import MAX_LENGTH, Node, Stream
from mploader.graph.positions import Position

COUNT = range(MAX_LENGTH + 1)


def anything(position: Position) -> bool:
    return True


def is_number(value: Any) -> bool:
    """One that sums of floats can hold."""
    return type(value) in (int, float) and abs(value) < 1e300


def optional(shape: Any) -> Callable[[Position], bool]:
    return lambda position: position is None or fits(position, shape)


def list_of(shape: Any) -> Callable[[Position], bool]:
    return lambda items: type(items) is list and all(fits(item, shape) for item in items)


def dict_of(shape: Any) -> Callable[[Any], bool]:
    return lambda items: type(items) is dict and list_of(shape)(list(items.values()))


def parts_of(shape: Any, position: Position) -> Iterator[tuple[Node, Position]]:
    """The nodes in a shape, each with its part of a position that holds no replays."""
    if isinstance(shape, Node):
        yield shape, position
    elif isinstance(shape, list) and position is not None:
        for part in zip(shape, position, strict=True):
            yield from parts_of(*part)


def fits(position: Position, shape: Any) -> bool:
    if (replay := replay_in(position)) is not None and shape is not anything:
        return fits(replay.own, shape)
    if isinstance(shape, Stream) and not shape.indexed:
        return position is None or fits(position, shape.position_shape(position))
    if isinstance(shape, Node):
        # A rank may stand up to a round past the end, so there is no tighter bound.
        return position is None or fits(position, COUNT)
    if isinstance(shape, range):
        return type(position) is int and position in shape
    if isinstance(shape, list):
        return (
            type(position) is list
            and len(position) == len(shape)
            and all(map(fits, position, shape))
        )
    return bool(shape(position))
