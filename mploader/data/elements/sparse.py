"""SciPy sparse arrays as leaves. They stack and slice as COO, the one format of any dimension."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mploader import versions


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def stack(items: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """The items along a new first axis, each in the corner of an array of `shape`."""
    from scipy.sparse import coo_array

    versions.require("scipy", "batching sparse arrays")
    parts = [item.tocoo() for item in items]
    rows = np.repeat(np.arange(len(parts)), [len(part.data) for part in parts])
    coords = [np.concatenate(axis) for axis in zip(*(part.coords for part in parts), strict=True)]
    data = np.concatenate([part.data for part in parts])
    return coo_array((data, (rows, *coords)), shape=(len(parts), *shape))


class SparseRows:
    """The slices of a sparse array along its first axis."""

    def __init__(self, array: Any) -> None:
        versions.require("scipy", "slicing a sparse array")
        coo = array.tocoo()
        order = np.argsort(coo.coords[0], kind="stable")
        self.shape = coo.shape
        self.data = coo.data[order]
        self.coords = [axis[order] for axis in coo.coords[1:]]
        self.offsets = np.searchsorted(coo.coords[0][order], np.arange(coo.shape[0] + 1))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, row: int) -> Any:
        from scipy.sparse import coo_array

        ((start, stop),) = pairwise(self.offsets[row : row + 2])
        if not self.coords:
            return self.data[start:stop].sum(dtype=self.data.dtype)
        coords = tuple(axis[start:stop] for axis in self.coords)
        return coo_array((self.data[start:stop], coords), shape=self.shape[1:], copy=True)
