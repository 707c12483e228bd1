"""The keys of epochs and records, and the seeds of ops and lanes."""

from mploader.data.columns.types import Indices
from mploader.order.hashing import digest

_OFFSET_BITS = 40
_IN_FILE = 1 << 58


def key_of_epoch(epoch: int) -> int:
    return int(digest(epoch))


def op_entropy(loader_seed: int, own_seed: int | None, place: int) -> int:
    """The number that sets a random op apart: from its own seed, or else from its place."""
    own = (0, place) if own_seed is None else (1, own_seed)
    return int(digest(loader_seed, *own))


def function_entropy(loader_seed: int, function_place: int) -> int:
    """The same for what an op's function draws from global generators, or from its own."""
    return int(digest(loader_seed, 2, function_place))


def lane_seed(seed: int, lane: int) -> int:
    """`seed`, made a lane's own. Lane 0 keeps it, so that a single lane changes nothing."""
    return int(digest(seed, lane, 4)) if lane else seed


def record_ids(files: Indices | int, offsets: Indices) -> Indices:
    """For records that are known by file and offset, because none were counted."""
    ids: Indices = _IN_FILE | ((files << _OFFSET_BITS) + offsets) % _IN_FILE
    return ids
