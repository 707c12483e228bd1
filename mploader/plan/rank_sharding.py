"""Making one rank's pipeline, with the choice of its elements as far down as the order allows."""

import dataclasses
import math
from typing import Any, NamedTuple

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, with_inputs
from mploader.ops.batch import Batch
from mploader.ops.slice import Take
from mploader.plan.nodes.bundle import Bundle, Unbundle
from mploader.plan.nodes.lane_steps import AgreedSteps, LaneSteps, Peers
from mploader.plan.nodes.lanes import EndRule, Lanes
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.nodes.remainder import Fillers, MayDrop
from mploader.plan.planner import chain, stacked


class Share(NamedTuple):
    rank: int = 0
    world_size: int = 1
    remainder: str | None = None
    """None is "drop" where `may_drop` allows that, and else an error."""

    @property
    def fills(self) -> bool:
        return self.remainder == "pad" and self.world_size > 1


def may_drop(root: Node, share: Share) -> MayDrop:
    if share.remainder is not None or share.world_size == 1:
        return MayDrop.ANYTHING
    return MayDrop.LAST_ROUND if root.end_is_reshuffled else MayDrop.NOTHING


def lanes_of(root: Node) -> Lanes | None:
    """The lanes of a stream, under the few ops that may follow them."""
    while root.has_lanes and not isinstance(root, Lanes):
        root = root.input
    return root if isinstance(root, Lanes) else None


def own_lanes(count: int, share: Share) -> range:
    """Ranks whose numbers differ by a multiple of its step run the same ones."""
    groups = math.gcd(count, share.world_size)
    return range(share.rank % groups, count, groups)


def for_rank(root: Node, share: Share, peers: Peers | None = None) -> Node:
    """`peers` are the other ranks, if there is a way to reach them."""
    allowed = may_drop(root, share)
    if (lanes := lanes_of(root)) is not None:
        own = _through_lanes(root, lanes, share, allowed, peers)
    else:
        own = root if share.world_size == 1 else _pushed_down(_maps_last(root), share, allowed)
    return Fillers(inputs=(own, root), one_gap=lanes is None) if share.fills else own


def _pushed_down(node: Node, share: Share, allowed: MayDrop) -> Node:
    if node.one_to_one and not node.indexed:
        return with_inputs(node, (_pushed_down(child, share, allowed) for child in node.inputs))
    return RankShare(inputs=(node,), **_arguments(share, allowed))


def _arguments(share: Share, allowed: MayDrop) -> dict[str, Any]:
    return share._asdict() | {"remainder": share.remainder or "drop", "may_drop": allowed}


def _maps_last(node: Node) -> Node:
    """The same elements and positions, with one-to-one ops moved after those that only count."""
    if node.indexed or not (node.one_to_one or node.only_counts or isinstance(node, Batch)):
        return node
    node = with_inputs(node, map(_maps_last, node.inputs))
    if node.one_to_one:
        return node
    maps, base = chain(node.input, Elementwise)
    if isinstance(node, Batch):
        bundles = Bundle(inputs=(base,), size=node.size, drop_remainder=node.drop_remainder)
        return Unbundle(inputs=(bundles,), maps=tuple(maps), batch=node, identity=node.identity)
    return stacked([node, *maps], base)


def _through_lanes(
    root: Node, lanes: Lanes, share: Share, allowed: MayDrop, peers: Peers | None
) -> Node:
    rank, size, remainder = share
    maps, stops = list[Node](), list[int]()
    while root is not lanes:
        if not isinstance(root, Take):
            maps.insert(0, root)
        elif root.stop is not None:
            stops.append(root.stop)
        root = root.input
    stop, own = min(stops, default=None), own_lanes(lanes.count, share)
    groups = own.step
    endless = lanes.input.never_ends
    agrees = groups > 1 and remainder != "keep" and peers is not None and not endless
    rule = None if groups == 1 else _end_rule(remainder, stop, agrees, peers is not None)
    lanes = dataclasses.replace(lanes, own=own, end_rule=rule)
    node: Node
    if groups == size:
        node = lanes.with_body(stacked(maps, lanes.input))
    else:
        within = Share(rank // groups, size // groups, remainder)
        node = stacked(maps, RankShare(inputs=(lanes,), **_arguments(within, allowed)))
    node = LaneSteps(inputs=(node,), groups=groups, stop=stop, **_arguments(share, allowed))
    if agrees and peers is not None:
        node = AgreedSteps(
            inputs=(node,), world_size=size, fills=share.fills, may_drop=allowed, peers=peers
        )
    return node


def _end_rule(
    remainder: str | None, stop: int | None, agrees: bool, has_peers: bool
) -> EndRule | None:
    if remainder == "keep" or agrees:
        text = (
            "so the ranks together would not get the first elements that take() asks for. Call "
            "repeat() before lanes(), or leave out take()."
        )
        return None if stop is None or remainder in (None, "drop") else EndRule(text, before=stop)
    if has_peers:
        text = (
            "and it was the last of this rank, in spite of repeat(). Use fewer lanes, or more data."
        )
        return EndRule(text, only_last=True)
    return EndRule(
        "and this rank cannot tell the others, so their steps would differ. Initialize "
        "torch.distributed or jax.distributed and pass distributed=True; or call repeat() before "
        'lanes(); or pass remainder="keep".'
    )
