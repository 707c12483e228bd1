"""Cutting an element along its first axis, for `unbatch` and `from_tensor_slices`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mploader.data.columns.types import (
    ARRAYS,
    SCALARS,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
)
from mploader.data.elements import sparse, tensors
from mploader.data.elements.ragged import Ragged
from mploader.data.elements.spec import Spec
from mploader.data.elements.structure import Layout, layout_of, leaves, map_leaves, types_of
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
    spec = _without_ragged(spec)
    for path, leaf in leaves(spec):
        if not leaf.shape:
            raise _scalar(path)
    leading_size({path: leaf.shape[0] for path, leaf in leaves(spec)})
    return map_leaves(_sliced_leaf, spec)


def _without_ragged(spec: Any) -> Any:
    if type(spec) is Ragged:
        values = _without_ragged(spec.values)
        return values.with_shape((None, None, *values.shape[1:]))
    layout = layout_of(spec)
    return spec if layout is None else layout.build(map(_without_ragged, layout.children(spec)))


def _sliced_leaf(leaf: Spec) -> Spec:
    text = len(leaf.shape) == 1 and getattr(leaf.dtype, "kind", "") in ("U", "S", "T")
    return Spec((), np.dtype(object)) if text else leaf.with_shape(leaf.shape[1:])


def count_slices(element: Any) -> int:
    return leading_size(dict(_sizes(element, "element"))) or 0


def _sizes(value: Any, path: str) -> Iterator[tuple[str, int | None]]:
    if type(value) is Ragged:
        yield path, len(_checked_offsets(value, path)) - 1
    elif (layout := layout_of(value)) is not None:
        for key, child in zip(layout.keys, layout.children(value), strict=True):
            yield from _sizes(child, layout.path(path, key))
    elif isinstance(value, list):
        yield path, len(value)
    elif (
        isinstance(value, np.ndarray) or tensors.is_tensor(value) or sparse.is_sparse(value)
    ) and value.shape:
        yield path, value.shape[0]
    elif isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        raise ElementError(
            f"cannot slice {path}: it is a {type(value).__name__}, and not an array of NumPy or torch. "
            "Convert it with numpy.asarray, or read its rows one by one with Dataset.from_source"
        )
    else:
        raise _scalar(path)


def _checked_offsets(ragged: Ragged, path: str) -> Indices:
    offsets, values = np.asarray(ragged.offsets), ragged.values
    is_nested = type(values) is Ragged
    count = len(_checked_offsets(values, f"{path}.values")) - 1 if is_nested else len(values)
    if offsets.ndim == 1 and offsets.dtype.kind in "iu" and len(offsets):
        offsets = offsets.astype(np.int64)
        if (np.diff(offsets, prepend=0, append=count) >= 0).all():
            return offsets
    raise ElementError(
        f"{path} is a Ragged whose offsets are not integers that rise within its {count:,} values"
    )


def slices(element: Any) -> Column:
    """The slices, as a column that shares memory with the element."""
    if type(element) is dict and types_of(arrays := list(element.values())) == {np.ndarray}:
        fields: list[Any] = [as_dense(array) if array.ndim else None for array in arrays]
        if None not in fields and len(set(map(len, arrays))) == 1:  # No path need be written.
            return Record(Layout(dict, tuple(element)), fields, len(arrays[0]))
    return _slices(element, count_slices(element))


def _slices(element: Any, count: int) -> Column:
    if type(element) is Ragged:
        values, offsets = element.values, np.asarray(element.offsets).astype(np.int64)
        if type(values) is not np.ndarray or values.dtype.hasobject:
            return Rows(Ragged(values, offsets).rows())
        return RaggedColumn(Dense(values[offsets[0] : offsets[-1]], ARRAYS), offsets - offsets[0])
    if isinstance(element, list) or (type(element) is np.ndarray and element.dtype.kind == "O"):
        return Rows(list(element))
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
