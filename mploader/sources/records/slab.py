"""Records that lie side by side in one buffer, and are cut out only if they are needed one by one."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mploader.data.columns.types import Array, Indices


class Slab(Sequence[Any]):
    """Record i is `data[bounds[i]:bounds[i + 1]]`, and none is empty."""

    def __init__(self, data: bytes, bounds: Indices) -> None:
        self._data, self.bounds = data, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self._data[self.bounds[rows] : self.bounds[rows + 1]]
        if rows.step == 1:
            return Slab(self._data, self.bounds[rows.start : rows.start + len(rows) + 1])
        return [self[row] for row in rows]

    def __iter__(self) -> Iterator[bytes]:
        data = self._data
        return iter([data[start:stop] for start, stop in pairwise(self.bounds.tolist())])

    def joined(self) -> bytes:
        return self._data[self.bounds[0] : self.bounds[-1]]

    def may_hold(self, part: bytes) -> bool:
        return self._data.find(part, self.bounds[0], self.bounds[-1]) >= 0

    def first_bytes(self) -> Array:
        return np.frombuffer(self._data, np.uint8)[self.bounds[:-1]]


def joined(records: Sequence[bytes]) -> bytes:
    return records.joined() if isinstance(records, Slab) else b"".join(records)


def are_sound(records: Sequence[Any]) -> bool:
    """Whether none is an exception."""
    return isinstance(records, Slab) or not any(
        issubclass(kind, Exception) for kind in set(map(type, records))
    )
