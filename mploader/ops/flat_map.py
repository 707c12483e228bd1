"""`flat_map`."""

from mploader.graph.expansion import Expansion


class FlatMap(Expansion):
    kind = "flat_map"
