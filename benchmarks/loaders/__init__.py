"""One module per loader. Its `build(workload, variant)` returns a function that starts an epoch."""

from typing import NamedTuple

BASIC = ("big", "small", "single", "jpeg", "text", "table", "skew", "wide")
SHAPES = ("regroup", "shuffled", "step")
_DEEPER = ("big", "small", "jpeg", "skew")


class Contender(NamedTuple):
    module: str
    variants: dict[str, tuple[str, ...]]
    """The settings that are tried, and on which workloads."""
    shares: dict[str, float] = {}  # noqa: RUF012
    """Where a whole epoch would take many seconds, the part of the data that it is given."""
    is_peer: bool = True


LOADERS = {
    "mploader": Contender("ours", {"default": (*BASIC, *SHAPES, "cuda")}, is_peer=False),
    "drop-in": Contender("dropin", {"default": ("big", "small", "jpeg")}, is_peer=False),
    "loop": Contender("plain", {"default": (*BASIC[:6], "regroup")}, is_peer=False),
    "torch": Contender(
        "pytorch",
        {
            "default": (*BASIC, *SHAPES, "cuda"),
            "look-ahead": (*_DEEPER, "wide"),
            "batch sampler": ("table",),
        },
        {
            "big": 0.3,
            "small": 0.3,
            "single": 0.005,
            "table": 0.15,
            "skew": 0.125,
            "wide": 0.25,
            "regroup": 0.3,
        },
    ),
    "Grain": Contender(
        "with_grain",
        {"default": (*BASIC, "step"), "look-ahead": _DEEPER},
        {
            "big": 0.3,
            "small": 0.3,
            "single": 0.005,
            "text": 0.01,
            "table": 0.05,
            "skew": 0.125,
            "wide": 0.25,
        },
    ),
    "SPDL": Contender(
        "with_spdl",
        {
            "default": (*BASIC, "step"),
            "look-ahead": ("skew",),
            "subprocess": ("big", "small", "jpeg"),
        },
        {"small": 0.3, "single": 0.005, "text": 0.01, "skew": 0.125, "wide": 0.25},
    ),
    "tf.data": Contender(
        "with_tfdata",
        {"default": BASIC, "look-ahead": ("skew",)},
        {
            "big": 0.3,
            "small": 0.01,
            "single": 0.005,
            "text": 0.01,
            "table": 0.2,
            "skew": 0.125,
            "wide": 0.25,
        },
    ),
    "mploader on Ray": Contender(
        "ours_on_ray", {"default": ("big", "jpeg")}, {"big": 0.3}, is_peer=False
    ),
    "Ray Data": Contender(
        "with_ray_data", {"default": ("big", "jpeg")}, {"big": 0.3}, is_peer=False
    ),
}
