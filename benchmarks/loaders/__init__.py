"""One module per loader. Its `build(workload, variant)` returns a function that starts an epoch."""

from typing import NamedTuple

BASIC = ("big", "small", "single", "jpeg", "text", "table", "skew", "wide")
SHAPES = ("regroup", "shuffled", "step")
_BY_BATCH = ("big", "small", "jpeg")
_SHARES = {"big": 0.3, "single": 0.01, "skew": 0.125, "wide": 0.25}


class Contender(NamedTuple):
    module: str
    variants: dict[str, tuple[str, ...]]
    """The settings that are tried, and on which workloads."""
    shares: dict[str, float] = {}  # noqa: RUF012
    """Where a whole epoch would take many seconds, the part of the data that it is given."""
    is_peer: bool = True

    def share(self, workload, variant):
        return 1 if variant == "in chunks" else self.shares.get(workload, 1)


LOADERS = {
    "mploader": Contender("ours", {"default": (*BASIC, *SHAPES, "cuda")}, is_peer=False),
    "drop-in": Contender("dropin", {"default": ("big", "small", "jpeg")}, is_peer=False),
    "loop": Contender("plain", {"default": (*BASIC[:6], "regroup")}, is_peer=False),
    "torch": Contender(
        "pytorch",
        {
            "default": (*BASIC, *SHAPES, "cuda"),
            "look-ahead": ("jpeg", "skew", "wide"),
            "arrays": ("small", "single", "text", "regroup", "step"),
            "batch sampler, arrays": ("table",),
            "in chunks": ("single",),
        },
        _SHARES | {"table": 0.3, "regroup": 0.3},
    ),
    "Grain": Contender(
        "with_grain",
        {"default": (*BASIC, "step"), "look-ahead": ("skew",), "whole batches": _BY_BATCH},
        _SHARES,
    ),
    "SPDL": Contender(
        "with_spdl",
        {
            "default": (*BASIC, "step"),
            "look-ahead": ("skew",),
            "subprocess": ("big", "jpeg"),
            "processes": ("small", "text"),
        },
        _SHARES | {"big": 1},
    ),
    "tf.data": Contender(
        "with_tfdata",
        {
            "default": ("single", "jpeg", "text", "table", "skew", "wide"),
            "whole batches": _BY_BATCH,
        },
        _SHARES,
    ),
    "mploader on Ray": Contender(
        "ours_on_ray", {"default": ("big", "jpeg")}, {"big": 0.3}, is_peer=False
    ),
    "Ray Data": Contender(
        "with_ray_data", {"default": ("big", "jpeg")}, {"big": 0.3}, is_peer=False
    ),
}
