"""What is known about the shape and dtype of a leaf before it exists."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np

from mploader.data.elements import sparse, tensors
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.data.elements.times import time_dtype

Shape = tuple[int | None, ...]


class Spec:
    """A leaf's `shape`, with None for a size that varies, its `dtype`, and whether it is `sparse`.

    Text and other objects have the dtype `object`. Torch tensors keep their torch dtype.
    """

    __slots__ = ("dtype", "shape", "sparse")

    def __init__(self, shape: Shape, dtype: Any, sparse: bool = False) -> None:
        self.shape = shape
        self.dtype = dtype
        self.sparse = sparse

    def with_shape(self, shape: Shape) -> Spec:
        return Spec(shape, self.dtype, self.sparse and bool(shape))

    def _fields(self) -> tuple[Any, ...]:
        return self.shape, str(self.dtype), self.sparse

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"Spec(shape={self.shape}, dtype={self.dtype}{', sparse=True' * self.sparse})"


OBJECT = Spec((), np.dtype(object))
INT64 = Spec((), np.dtype(np.int64))


def spec_of(element: Any) -> Any:
    """The structure of `element`, with a Spec for each leaf."""
    return map_leaves(_leaf_spec, element)


def _leaf_spec(leaf: Any) -> Spec:
    if isinstance(leaf, (str, bytes)):
        return OBJECT
    if isinstance(leaf, (np.ndarray, np.generic)) or tensors.is_tensor(leaf):
        return Spec(tuple(leaf.shape), leaf.dtype)
    if sparse.is_sparse(leaf):
        return Spec(tuple(leaf.shape), leaf.dtype, sparse=True)
    if isinstance(leaf, (bool, int, float, complex)):
        return Spec((), np.asarray(leaf).dtype)
    if isinstance(leaf, (date, timedelta)):
        return Spec((), time_dtype(type(leaf)))
    if isinstance(leaf, list):
        inner = common([_leaf_spec(item) for item in leaf] or [Spec((), np.dtype(float))]) or OBJECT
        return Spec((len(leaf), *inner.shape), inner.dtype)
    return OBJECT


def common(specs: Sequence[Any]) -> Any:
    """The narrowest spec that covers all of `specs`, or None if there is none."""
    first = specs[0]
    if any(spec is None for spec in specs):
        return None
    layout = layout_of(first)
    if layout is not None:
        if not all(layout.matches(layout_of(spec)) for spec in specs):
            return None
        fields = [common(field) for field in zip(*map(layout.children, specs), strict=True)]
        return None if any(field is None for field in fields) else layout.build(fields)
    kinds = {(len(s.shape), s.dtype, s.sparse) if isinstance(s, Spec) else None for s in specs}
    if len(kinds) > 1:
        return None
    sizes = zip(*(spec.shape for spec in specs), strict=True)
    return first.with_shape(tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes))
