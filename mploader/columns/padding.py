"""The shapes and values that batches are padded to, and the error for rows that do not fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.columns.types import Array
from mploader.elements.spec import Shape
from mploader.elements.structure import Layout, layout_of
from mploader.errors import ElementError


class Mismatch(ElementError):
    """Says which row of a batch does not fit."""

    row = 0

    def at(self, row: int) -> Mismatch:
        self.row = row
        return self


class Padding(NamedTuple):
    """The shapes and values of `padded_batch`: a structure like the element's, or one for all."""

    shapes: Any = None
    values: Any = None
    default: int | None = None
    """The size for axes that `shapes` leaves open; without `shapes`, for the first axis."""

    @property
    def to_longest(self) -> bool:
        return self.shapes is None and self.default is None

    def field(self, layout: Layout, index: int, path: str) -> Padding:
        shapes = self.shapes
        if isinstance(shapes, list) and issubclass(layout.kind, tuple):
            shapes = tuple(shapes)
        if shapes is not None and layout_of(shapes) is None:
            raise Mismatch(f"{path} is {layout}, but padded_shapes has {shapes!r} there")
        values = _pick(self.values, layout, index, path)
        return Padding(_pick(shapes, layout, index, path), values, self.default)

    def limits(self, rank: int, path: str) -> Shape:
        """The size to pad each axis of a leaf to, or None for the longest in the batch."""
        if self.shapes is None:
            return (self.default, *[None] * (rank - 1))[:rank]
        sizes = [self.shapes] if isinstance(self.shapes, (int, np.integer)) else list(self.shapes)
        if len(sizes) != rank:
            raise Mismatch(f"{path} has {rank} dimensions, but its padded shape is {self.shapes!r}")
        return tuple(self.default if size is None or size == -1 else int(size) for size in sizes)

    def shape(self, shapes: Sequence[tuple[int, ...]], path: str) -> tuple[int, ...]:
        """The shape that a batch's leaves are padded to."""
        limits = self.limits(len(shapes[0]), path)
        for row, shape in enumerate(shapes):
            if len(shape) != len(limits):
                raise unequal(path, shapes[0], shape).at(row)
            if any(
                most is not None and size > most for size, most in zip(shape, limits, strict=True)
            ):
                raise Mismatch(
                    f"{path} has shape {shape}, which does not fit the padded shape {limits}; "
                    "padding never truncates, so cut it in a map first"
                ).at(row)
        longest = map(max, zip(*shapes, strict=True))
        return tuple(
            size if most is None else most for size, most in zip(longest, limits, strict=True)
        )

    def blank(self, shape: tuple[int, ...], dtype: np.dtype[Any], sample: Any, path: str) -> Array:
        """An array of nothing but padding. `sample` is one of the values that will go into it."""
        value = self.values
        if value is None:
            if dtype.kind != "O":
                return np.zeros(shape, dtype)
            value = b"" if isinstance(sample, bytes) else "" if isinstance(sample, str) else None
        elif dtype.kind in "US":
            dtype = np.result_type(dtype, np.asarray(value))
        try:
            scalar = np.asarray(value).astype(dtype)
            fits = scalar.ndim == 0 and (dtype.kind not in "biu" or scalar.item() == value)
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits:
            raise Mismatch(f"the padding value {value!r} does not fit {path}, which holds {dtype}")
        return np.full(shape, scalar, dtype)


def _pick(given: Any, layout: Layout, index: int, path: str) -> Any:
    own = layout_of(given)
    if own is None:
        return given
    if isinstance(given, dict) and set(own.keys) <= set(layout.keys):
        return given.get(layout.keys[index])
    if set(own.keys) != set(layout.keys):
        raise Mismatch(f"{path} is {layout}, but its padding is given as {own}")
    return own.children(given)[own.keys.index(layout.keys[index])]


def unequal(path: str, first: tuple[int, ...], other: tuple[int, ...]) -> Mismatch:
    advice = (
        "; use padded_batch, or ragged_batch without dense for this field"
        if len(first) == len(other)
        else ""
    )
    return Mismatch(f"cannot batch {path}: shapes {first} and {other} differ{advice}")
