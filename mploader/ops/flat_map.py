"""`flat_map`."""

from mploader.functions.expansion import Expansion
from mploader.graph.node import LaneSharder, Node, with_inputs


class FlatMap(Expansion):
    kind = "flat_map"

    def in_lanes(self, lanes: LaneSharder) -> Node:
        return with_inputs(self, [lanes.share(self.input, expanded_by=self)])
