"""How the memory budget is divided among a rank's lanes, and the warning for what does not fit."""

from collections import Counter
from dataclasses import dataclass, field

from mploader.graph import Context
from mploader.graph.lane import Need, Room
from mploader.graph.node import Node

_LEAST_WORTH_A_WARNING = 32 << 20


def room_of_each(lanes: int, budget: int) -> Room:
    """Half of the budget is for inside the lanes. The rest is for the elements that they have made."""
    return Room(budget // 2 // lanes, budget, lanes)


def bytes_ahead(budget: int) -> int:
    """For elements that wait for their turn. As much may wait in the driver's queue."""
    return budget // 4


@dataclass
class _Seen:
    """The lanes that this process has started, and what they held in all."""

    lanes: int = 0
    held: Counter[Need] = field(default_factory=Counter)


def check_room(node: Node, context: Context) -> None:
    """For a lane that has made its first element, and so has filled its buffers.

    The others are taken to be like those seen so far, so that the warning comes before they start.
    """
    room = context.room
    if room is None or room.lanes == 1:
        return
    seen: _Seen = context.op(node).memo.setdefault(_Seen, _Seen())
    seen.lanes += 1
    for held in room.held.values():
        seen.held[held.need] += held.nbytes
    sizes = {need: nbytes * room.lanes // seen.lanes for need, nbytes in seen.held.most_common()}
    if (total := sum(sizes.values())) <= max(room.budget, _LEAST_WORTH_A_WARNING):
        return
    parts = " ".join(
        f"{_in_mib(nbytes)} is for {need.what}; {need.advice}."
        for need, nbytes in sizes.items()
        if nbytes * 10 >= max(sizes.values())
    )
    context.warn(
        "lanes' memory",
        f"the {room.lanes:,} lanes of this rank will hold about {_in_mib(total)}, and the memory "
        f"budget is {_in_mib(room.budget)}. {parts} Or give each rank fewer lanes, with more ranks "
        f'or a smaller count. If the machine has room, pass memory="{(total >> 19) + 1}MiB".',
    )


def _in_mib(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):,.{0 if nbytes >= 10 << 20 else 1}f} MiB"
