"""The numbers that the keys of records are made from."""

from mploader.data.columns.types import Indices

_OFFSET_BITS = 40
_IN_FILE = 1 << 58


def record_ids(files: Indices | int, offsets: Indices) -> Indices:
    """For records that are known by file and offset, because none were counted."""
    ids: Indices = _IN_FILE | ((files << _OFFSET_BITS) + offsets) % _IN_FILE
    return ids
