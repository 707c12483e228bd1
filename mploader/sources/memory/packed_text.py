"""Long lists of strings that a source holds, such as paths, in arrays that workers can share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mploader.data.columns.types import offsets_of

_PACKED_FROM = 100_000


class PackedText:
    """Two arrays in place of the strings. As objects, each worker would need a copy of them all."""

    def __init__(self, items: Sequence[str]) -> None:
        encoded = [item.encode("utf-8", "surrogatepass") for item in items]
        self._offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(items)))
        self._text = np.frombuffer(bytearray().join(encoded), np.uint8)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> str:
        text = self._text[self._offsets[row] : self._offsets[row + 1]]
        return text.tobytes().decode("utf-8", "surrogatepass")


def packed_if_long(value: Any) -> Any:
    """For a source's `__getstate__`. The user's functions must never see the result."""
    long = type(value) in (list, tuple) and len(value) >= _PACKED_FROM
    return PackedText(value) if long and set(map(type, value)) == {str} else value
