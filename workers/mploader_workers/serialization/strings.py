"""Long lists of strings, such as paths, in a form that workers can share."""

import operator
from collections import UserList
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class SharedStrings(UserList[Any]):
    """Stands in for a list of `str`. As objects, each worker would need its own copy of them all.

    Indexing, `len` and iteration read shared memory. Any other use makes the list after all.
    """

    _text: NDArray[np.uint8]
    _offsets: NDArray[np.int64]

    @cached_property
    def data(self) -> list[str]:  # type: ignore[override]
        return list(self)

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if "data" in vars(self):
            return self.data[index]
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        row = range(len(self))[operator.index(index)]
        text = self._text[self._offsets[row] : self._offsets[row + 1]]
        return text.tobytes().decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return iter(self.data) if "data" in vars(self) else map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class PackedStrings:
    """A list of strings on its way to the workers, where it unpickles as `SharedStrings`."""

    def __init__(self, items: list[str]) -> None:
        encoded = [item.encode("utf-8", "surrogatepass") for item in items]
        self._offsets = np.zeros(len(items) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(items)), out=self._offsets[1:])
        self._text = np.frombuffer(bytearray().join(encoded), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._text, self._offsets)


def _arrive(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> SharedStrings:
    strings = SharedStrings.__new__(SharedStrings)
    strings._text, strings._offsets = text, offsets
    return strings
