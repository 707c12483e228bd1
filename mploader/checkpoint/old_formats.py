"""All that is here only to open the states of earlier formats. Each rule has a stored state in the tests.

A `Loader`'s state of format 1 has no hashes of data or of inner datasets, so those go unchecked.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mploader.graph.positions import Position

INNER_TAG = "dataset"
"""It starts a position in an inner dataset, from format 2 on."""


def state_body(fields: Mapping[str, Any]) -> Any:
    """A state's `position` as format 2 has it. In format 1 it is the pipeline's position alone."""
    return [fields["position"], None, ""] if fields["format"] == 1 else fields["position"]


def inner_position(saved: Position, identity: list[Any]) -> list[Any]:
    """A position in an inner dataset. Format 1 has only the dataset's own, without its `identity`."""
    is_tagged = type(saved) is list and len(saved) == 4 and saved[0] == INNER_TAG
    return saved if is_tagged else [INNER_TAG, *identity, saved]


def block_position(saved: list[Any], content_hash: Any) -> list[Any]:
    """A position in a block of a file. Format 1 has only the offset and the file's size."""
    return [*saved, content_hash] if len(saved) == 2 else saved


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
