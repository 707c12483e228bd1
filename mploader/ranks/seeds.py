"""Ranks share out one order, so all of them must make it from the same seeds."""

from mploader.determinism.checkpoint import short_hash
from mploader.errors import Error
from mploader.graph.node import Node, walk
from mploader.planning.reshuffling import draws_an_order
from mploader.ranks.group import Group, is_in_a_worker

_compared: set[str] = set()


def check_same_seeds(group: Group, root: Node, seed: int) -> None:
    """Raises on a rank whose seeds differ from those of the first rank to come here. None waits.

    Only a process's first loader with these ops is compared. Later ones may have a seed for each
    epoch, and the ranks need not make equally many of them.
    """
    nodes = list(walk(root))
    own = [getattr(node, "seed", None) for node in nodes if draws_an_order(node)]
    name = short_hash([group.size, *(node.kind for node in nodes)])
    if not own or group.size == 1 or name in _compared or is_in_a_worker():
        return
    said = f"seed={seed}" + "".join(f" and an op's seed={each}" for each in own if each is not None)
    if (first := group.first_said(f"seeds/{name}", said)) != said:
        raise Error(
            f"rank {group.rank} has {said}, and another rank has {first}. They would share out "
            "different orders, and so repeat some elements and miss others. Give all ranks the same "
            "seeds: each gets its own elements, and each element its own random draws."
        )
    _compared.add(name)
