"""Origins: the numbers by which elements are traced to their source.

The keys of records are made from these, so their values must never change.
"""

from mploader.columns.types import Indices

_OFFSET_BITS = 40
_IN_FILE = 1 << 58


def file_origins(files: Indices | int, offsets: Indices) -> Indices:
    """The origins of records that are known by file and offset, because none were counted."""
    origins: Indices = _IN_FILE | ((files << _OFFSET_BITS) + offsets) % _IN_FILE
    return origins


def name_origin(origin: int) -> str:
    if not _IN_FILE <= origin < 2 * _IN_FILE:
        return f"source element {origin}"
    file, offset = divmod(int(origin) - _IN_FILE, 1 << _OFFSET_BITS)
    return f"byte {offset} of source file {file}"


def locate(op: str, origin: int) -> str:
    return f"in {op}, at {name_origin(origin)}"
