"""Ranks share out one order, so all of them must make it from the same pipeline and seeds."""

from mploader.checkpoint.envelope import short_hash
from mploader.checkpoint.fingerprint import PipelineIdentity
from mploader.distributed.group import Group, is_in_a_worker
from mploader.errors import Error
from mploader.graph.node import Node, walk

_compared: set[str] = set()


def check_same_order(group: Group, root: Node, seed: int) -> None:
    """Raises on a rank whose order differs from that of the first rank to come here. None waits.

    Only a process's first loader with these ops is compared. Later ones may have a seed for each
    epoch, and the ranks need not make equally many of them.
    """
    nodes = list(walk(root))
    name = short_hash([group.size, *(node.kind for node in nodes)])
    if group.size == 1 or name in _compared or is_in_a_worker():
        return
    if own := [getattr(node, "seed", None) for node in nodes if node.draws_order]:
        said = f"seed={seed}" + "".join(f" and an op's seed={s}" for s in own if s is not None)
        if (first := group.first_said(f"seeds/{name}", said)) != said:
            raise Error(
                f"rank {group.rank} has {said}, and another rank has {first}. They would share out "
                "different orders, and so repeat some elements and miss others. Give all ranks the "
                "same seeds: each gets its own elements, and each element its own random draws."
            )
    identity = PipelineIdentity(root)
    said = f"{identity.fingerprint} {identity.outline}"
    if (first := group.first_said(f"pipelines/{name}", said)) != said:
        raise Error(
            f"rank {group.rank} has the pipeline {identity.outline}, and another rank has "
            f"{first.partition(' ')[2]}. Each would take only its share of its own, and miss the "
            "rest. With distributed=, give all ranks the whole dataset. If you divide it yourself, "
            "with shard or by files, pass world_size=1 instead."
        )
    _compared.add(name)
