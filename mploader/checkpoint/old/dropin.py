"""The earliest states of the drop-in `DataLoader`."""

from collections.abc import Callable, Mapping
from typing import Any


def predates_pulls(epoch: Mapping[str, Any]) -> bool:
    """Whether a drop-in's state is of the kind that read every sampler far ahead, and seeded no DataPipe."""
    return "pulls" not in epoch


def replay_far_ahead(sampling: Any, delivered: int, checksum_of: Callable[[Any, int], int]) -> int:
    """Brings a `Sampling` to such a state. Returns its checksum: of the latest draw and those ahead."""
    latest = None
    while sampling.delivered < delivered and not sampling.is_spent and sampling.draws.count:
        latest = sampling.draws.items.get(sampling.delivered)
        sampling.advance()
    checksum = 0
    for draw in [latest, *sampling.draws.items.values()]:
        checksum = checksum_of(draw, checksum)
    return checksum
