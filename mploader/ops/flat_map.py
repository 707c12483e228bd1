"""`flat_map`."""

from mploader.functions.expansion import Expansion


class FlatMap(Expansion):
    kind = "flat_map"
