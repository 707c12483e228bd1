"""The keys and origins of a chunk's rows, which are worked out only when they are asked for.

Most rows end in a batch, which keeps those of its first row alone. So a source notes how to find them,
and slicing, picking and joining note what they did. None of that costs anything for each row.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mploader.data.columns.types import Indices
from mploader.graph.origins import Traced
from mploader.order.hashing import Keys

ROW_BYTES = 16
_ROWS_FOR_ONE_LOOK_UP = 256
"""So many rows of whole arrays can be worked out in the time that one row takes alone."""
_LEAST_ROWS_A_PART = 64
_MOST_DEPTH = 4
"""What is picked from and joined again and again must not keep its whole past."""


class Labels:
    """Nobody may write into the arrays that it gives."""

    __slots__ = ("_keys", "_origins", "count")

    depth = 0

    def __init__(self, count: int) -> None:
        self.count = count
        self._keys: Keys | None = None
        self._origins: Indices | None = None

    @property
    def keys(self) -> Keys:
        if self._keys is None:
            self._keys = self._all_keys()
        return self._keys

    @property
    def origins(self) -> Indices:
        if self._origins is None:
            self._origins = self._all_origins()
        return self._origins

    def _all_keys(self) -> Keys:
        raise NotImplementedError

    def _all_origins(self) -> Indices:
        raise NotImplementedError

    def key(self, row: int) -> int:
        raise NotImplementedError

    def origin(self, row: int) -> int:
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Labels:
        raise NotImplementedError

    def take(self, rows: Indices) -> Labels:
        return Picked(self, rows)

    @property
    def nbytes(self) -> int:
        """Of a pickle."""
        return ROW_BYTES * self.count

    def listed(self) -> Listed:
        return Listed(self.keys, self.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.keys.tobytes() + self.origins.tobytes(),)


def _unpacked(data: bytes) -> Listed:
    words = np.frombuffer(data, np.uint64)
    half = len(words) // 2
    return Listed(words[:half], words[half:].view(np.int64))


class Listed(Labels):
    __slots__ = ()

    _keys: Keys
    _origins: Indices

    def __init__(self, keys: Keys, origins: Indices) -> None:
        self.count, self._keys, self._origins = len(keys), keys, origins

    def _all_keys(self) -> Keys:
        return self._keys

    def _all_origins(self) -> Indices:
        return self._origins

    def key(self, row: int) -> int:
        return int(self._keys[row])

    def origin(self, row: int) -> int:
        origin: int = self._origins.item(row)
        return origin

    def slice(self, start: int, stop: int) -> Labels:
        return Listed(self._keys[start:stop], self._origins[start:stop])

    def take(self, rows: Indices) -> Labels:
        return Listed(self._keys[rows], self._origins[rows])


class Numbered(Labels):
    """Those of a source. Number n has the key `salt ^ (first_id + n)` and the origin `first_origin + n`."""

    __slots__ = ("_numbers", "_rule")

    def __init__(
        self, numbers: range | Indices, salt: int, first_id: int, first_origin: int
    ) -> None:
        self.count, self._keys, self._origins = len(numbers), None, None
        self._numbers, self._rule = numbers, (salt, first_id, first_origin)

    def _plus(self, offset: int) -> Indices:
        numbers = self._numbers
        if isinstance(numbers, range):
            return _numbers_at(numbers, np.arange(self.count), offset)
        return numbers + offset if offset else numbers

    def _all_keys(self) -> Keys:
        return self._plus(self._rule[1]).view(np.uint64) ^ np.uint64(self._rule[0])

    def _all_origins(self) -> Indices:
        return self._plus(self._rule[2])

    def key(self, row: int) -> int:
        return self._rule[0] ^ (self._rule[1] + int(self._numbers[row]))

    def origin(self, row: int) -> int:
        return self._rule[2] + int(self._numbers[row])

    def slice(self, start: int, stop: int) -> Labels:
        return Numbered(self._numbers[start:stop], *self._rule)

    def take(self, rows: Indices) -> Labels:
        numbers, (salt, first_id, first_origin) = self._numbers, self._rule
        if not isinstance(numbers, range):
            return Numbered(numbers[rows], *self._rule)
        if numbers.step != 1:
            return Numbered(_numbers_at(numbers, rows, 0), *self._rule)
        return Numbered(rows, salt, first_id + numbers.start, first_origin + numbers.start)

    def followed_by(self, other: Labels) -> Numbered | None:
        """Both as one range, if they are."""
        if type(other) is Numbered and other._rule == self._rule:
            first, second = self._numbers, other._numbers
            if type(first) is range and type(second) is range and first.step == second.step == 1:
                both = range(first.start, second.stop)
                return Numbered(both, *self._rule) if first.stop == second.start else None
        return None

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self._numbers, range) else self._numbers.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbered, (self._numbers, *self._rule)


def _numbers_at(numbers: range, rows: Indices, offset: int) -> Indices:
    return (rows if numbers.step == 1 else rows * numbers.step) + (numbers.start + offset)


class Paired(Labels):
    """The keys of some labels with the origins of others, for rows that have two numbers."""

    __slots__ = ("_of_keys", "_of_origins")

    def __init__(self, of_keys: Labels, of_origins: Labels) -> None:
        super().__init__(of_keys.count)
        self._of_keys, self._of_origins = of_keys, of_origins

    def _all_keys(self) -> Keys:
        return self._of_keys.keys

    def _all_origins(self) -> Indices:
        return self._of_origins.origins

    def key(self, row: int) -> int:
        return self._of_keys.key(row)

    def origin(self, row: int) -> int:
        return self._of_origins.origin(row)

    def slice(self, start: int, stop: int) -> Labels:
        return Paired(self._of_keys.slice(start, stop), self._of_origins.slice(start, stop))

    def take(self, rows: Indices) -> Labels:
        return Paired(self._of_keys.take(rows), self._of_origins.take(rows))

    @property
    def nbytes(self) -> int:
        return self._of_keys.nbytes + self._of_origins.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Paired, (self._of_keys, self._of_origins)


class Picked(Labels):
    __slots__ = ("_rows", "_source", "depth")

    def __init__(self, source: Labels, rows: Indices) -> None:
        super().__init__(len(rows))
        self._source, self._rows, self.depth = source, rows, source.depth + 1

    def _are_few(self) -> bool:
        return self.count * _ROWS_FOR_ONE_LOOK_UP < self._source.count

    def _all_keys(self) -> Keys:
        if self._are_few():
            return np.fromiter(map(self._source.key, self._rows.tolist()), np.uint64)
        return self._source.keys[self._rows]

    def _all_origins(self) -> Indices:
        if self._are_few():
            origins = list(map(self._source.origin, self._rows.tolist()))
            is_traced = any(issubclass(kind, Traced) for kind in set(map(type, origins)))
            return np.fromiter(origins, object if is_traced else np.int64)
        return self._source.origins[self._rows]

    def key(self, row: int) -> int:
        return self._source.key(int(self._rows[row]))

    def origin(self, row: int) -> int:
        return self._source.origin(int(self._rows[row]))

    def slice(self, start: int, stop: int) -> Labels:
        return Picked(self._source, self._rows[start:stop])

    def take(self, rows: Indices) -> Labels:
        return Picked(self._source, self._rows[rows])

    @property
    def nbytes(self) -> int:
        return min(self._source.nbytes + self._rows.nbytes, ROW_BYTES * self.count)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.nbytes < ROW_BYTES * self.count:
            return Picked, (self._source, self._rows)
        return super().__reduce__()


class Joined(Labels):
    __slots__ = ("_starts", "depth", "parts")

    def __init__(self, parts: list[Labels]) -> None:
        self.parts, self._starts = parts, [0, *accumulate([part.count for part in parts])]
        self.depth = 1 + max([part.depth for part in parts])
        super().__init__(self._starts[-1])

    def _all_keys(self) -> Keys:
        return np.concatenate([part.keys for part in self.parts])

    def _all_origins(self) -> Indices:
        return np.concatenate([part.origins for part in self.parts])

    def key(self, row: int) -> int:
        which = bisect_right(self._starts, row) - 1
        return self.parts[which].key(row - self._starts[which])

    def origin(self, row: int) -> int:
        which = bisect_right(self._starts, row) - 1
        return self.parts[which].origin(row - self._starts[which])

    def slice(self, start: int, stop: int) -> Labels:
        starts, parts = self._starts, []
        for which in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            part, first = self.parts[which], starts[which]
            parts.append(part.slice(max(0, start - first), min(part.count, stop - first)))
        return Joined(parts) if len(parts) > 1 else parts[0] if parts else NONE

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.parts,)


NONE = Listed(np.zeros(0, np.uint64), np.zeros(0, np.int64))


def joined(several: Sequence[Labels]) -> Labels:
    """One after another."""
    parts: list[Labels] = []
    for labels in several:
        for part in labels.parts if type(labels) is Joined else (labels,):
            last = parts[-1] if parts else None
            if type(last) is Numbered and (both := last.followed_by(part)) is not None:
                parts[-1] = both
            else:
                parts.append(part.listed() if part.depth >= _MOST_DEPTH else part)
    if len(parts) == 1:
        return parts[0]
    result = Joined(parts)
    return result.listed() if result.count < _LEAST_ROWS_A_PART * len(parts) else result
