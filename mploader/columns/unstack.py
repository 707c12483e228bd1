"""Cutting an element along its first axis, for `unbatch` and `from_tensor_slices`."""

from typing import Any

import numpy as np

from mploader.columns.types import ARRAYS, SCALARS, Column, Dense, Record, Rows
from mploader.elements import sparse, tensors
from mploader.elements.spec import Spec
from mploader.elements.structure import layout_of, leaves, map_leaves
from mploader.errors import ElementError


def leading_size(sizes: dict[str, int | None]) -> int | None:
    """The size that all fields agree on, where None stands for one that is not known."""
    if not sizes:
        raise ElementError("cannot slice an element that has no fields")
    known = {path: size for path, size in sizes.items() if size is not None}
    first = next(iter(known), "")
    for path, size in known.items():
        if size != known[first]:
            raise ElementError(
                f"all fields must have the same leading dimension, but {first} has "
                f"{known[first]} and {path} has {size}"
            )
    return known.get(first)


def _scalar(path: str) -> ElementError:
    return ElementError(f"cannot slice {path}: it is a scalar, with no leading dimension")


def sliced_spec(spec: Any) -> Any:
    """The spec of an element's slices. Raises if it can have none."""
    for path, leaf in leaves(spec):
        if not leaf.shape:
            raise _scalar(path)
    leading_size({path: leaf.shape[0] for path, leaf in leaves(spec)})
    return map_leaves(_sliced_leaf, spec)


def _sliced_leaf(leaf: Spec) -> Spec:
    text = len(leaf.shape) == 1 and getattr(leaf.dtype, "kind", "") in ("U", "S", "T")
    return Spec((), np.dtype(object)) if text else leaf.with_shape(leaf.shape[1:])


def count_slices(element: Any) -> int:
    sizes: dict[str, int | None] = {}
    for path, leaf in leaves(element):
        shaped = isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf) or sparse.is_sparse(leaf)
        if not (isinstance(leaf, list) or (shaped and leaf.shape)):
            raise _scalar(path)
        sizes[path] = leaf.shape[0] if shaped else len(leaf)
    return leading_size(sizes) or 0


def slices(element: Any) -> Column:
    """The slices, as a column that shares memory with the element."""
    return _slices(element, count_slices(element))


def _slices(element: Any, count: int) -> Column:
    layout = layout_of(element)
    if layout is not None:
        return Record(layout, [_slices(child, count) for child in layout.children(element)], count)
    dense = as_dense(element)
    if dense is not None:
        return dense
    source = sparse.SparseRows(element) if sparse.is_sparse(element) else element
    return Rows([source[row] for row in range(count)])


def as_dense(leaf: Any) -> Dense | None:
    """A plain array or tensor as the column of its slices."""
    if tensors.is_plain_tensor(leaf):
        return Dense(tensors.as_array(leaf), tensors.dtype_name(leaf))
    if type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.hasobject:
        return Dense(np.asarray(leaf), ARRAYS if leaf.ndim > 1 else SCALARS)
    return None
