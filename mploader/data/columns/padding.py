"""The shapes and values that batches are padded to, and the error for rows that do not fit."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements import tensors
from mploader.data.elements.padding_roles import (
    PADDING,
    Role,
    ambiguity,
    may_be_token_id,
    role_of,
    tokens_beside,
)
from mploader.data.elements.spec import Shape
from mploader.data.elements.structure import Layout, layout_of
from mploader.errors import ElementError


class Mismatch(ElementError):
    """Says which row of a batch does not fit."""

    row = 0

    def at(self, row: int) -> Mismatch:
        self.row = row
        return self


class _FieldValue(NamedTuple):
    """What the user's `padding_values` come to for one field of an element."""

    given: Any
    role: Role | None = None
    is_own: bool = True
    """Whether it was given for this very field, and not as one value for all."""
    unknown_field: tuple[Any, Any] | None = None
    """If it may be meant for a field of tokens alone: the names of that field and of this one."""


class Padding(NamedTuple):
    """The shapes and values of `padded_batch`: a structure like the element's, or one for all.

    Its three fields are part of fingerprints.
    """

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
        outer, name = self._value, layout.names[index]
        given, role = _pick(outer.given, layout, index, path), role_of(name)
        is_own, unknown_field = layout_of(outer.given) is not None, None
        if role is None and outer.role in PADDING:  # As in {"labels": {"ner": ..., "pos": ...}}.
            role, is_own = outer.role, is_own or outer.is_own
        elif role is None and not is_own and may_be_token_id(given) and type(self) is not Broadcast:
            tokens = tokens_beside(name, layout.names)
            unknown_field = outer.unknown_field if tokens is None else (tokens, name)
        value = _FieldValue(given, role, is_own, unknown_field)
        return type(self)(_pick(shapes, layout, index, path), value, self.default)

    @property
    def _value(self) -> _FieldValue:
        return self.values if type(self.values) is _FieldValue else _FieldValue(self.values)

    @property
    def number(self) -> Any:
        """What a field of numbers is padded with; None if nothing says, which is to say 0."""
        given, role, is_own, _ = self._value
        if role in PADDING and (given is None or not is_own):
            return PADDING[role] if given is not None or PADDING[role] else None
        return given

    def dtype_for(self, dtype: Any) -> Any:
        """The NumPy or torch dtype of a padded field of sequences."""
        return signed_dtype(dtype, self._value.role, self.number)

    def widened(self, array: Any, path: str) -> Any:
        """An array or a tensor in the dtype that `dtype_for` gives."""
        return with_sign(array, self._value.role, self.number, path)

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

    def scalar(self, dtype: np.dtype[Any], path: str, sample: Any = None) -> Array:
        """The padding value. `sample` is one of the values that it will stand beside."""
        is_numeric = dtype.kind not in "OUST" or isinstance(sample, (int, float))
        value = self.number if is_numeric else self._value.given
        if unknown_field := self._value.unknown_field:
            example = dict(zip(unknown_field, (value, 0), strict=True))
            raise Mismatch(ambiguity("padding_values", value, path, unknown_field[0], example))
        if value is None:
            if dtype.kind != "O":
                return np.zeros((), dtype)
            value = b"" if isinstance(sample, bytes) else "" if isinstance(sample, str) else None
        elif dtype.kind in "US":
            dtype = np.result_type(dtype, np.asarray(value))
        return scalar_for(dtype, "the padding value", value, path)

    def blank(self, shape: tuple[int, ...], dtype: np.dtype[Any], sample: Any, path: str) -> Array:
        """An array of nothing but padding."""
        scalar = self.scalar(dtype, path, sample)
        if self.number is None and dtype.kind != "O":
            return np.zeros(shape, dtype)
        return np.full(shape, scalar)


class Broadcast(Padding):
    """A single value is meant for the fields with no role too, even beside a field of tokens.

    This is a class, and not a field, so that it stays out of fingerprints.
    """

    __slots__ = ()


def padding_of(shapes: Any, values: Any, broadcast: bool, default: int | None = None) -> Padding:
    return (Broadcast if broadcast else Padding)(shapes, values, default)


def scalar_for(dtype: np.dtype[Any], what: str, value: Any, path: str) -> Array:
    """A separator or a padding value, in the dtype of a field that can hold it."""
    try:
        scalar = np.asarray(value).astype(dtype)
        if scalar.ndim == 0 and (dtype.kind not in "biu" or scalar.item() == value):
            return scalar
    except (TypeError, ValueError, OverflowError):
        pass
    raise Mismatch(
        f"{what} {value!r} does not fit {path}, which holds {dtype}; convert that field in a map, "
        "or give it another value in a dict"
    )


_SIGNED = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def signed_dtype(dtype: Any, role: Role | None, value: Any) -> Any:
    """Unsigned labels get a sign if `value` needs one, in every batch, whether padded or not."""
    if role is not Role.LABELS or not isinstance(value, (int, np.integer)) or value >= 0:
        return dtype
    if isinstance(dtype, np.dtype):
        return np.dtype(_SIGNED[dtype.name]) if dtype.kind == "u" else dtype
    name = _SIGNED.get(str(dtype).removeprefix("torch."))
    return dtype if name is None else getattr(sys.modules["torch"], name)


def with_sign(array: Any, role: Role | None, value: Any, path: str) -> Any:
    """An array or a tensor in the dtype that `signed_dtype` gives."""
    if (dtype := signed_dtype(array.dtype, role, value)) is array.dtype:
        return array
    signed = array.to(dtype) if tensors.is_tensor(array) else array.astype(dtype)
    if (signed < 0).any():
        raise Mismatch(
            f"{path} has uint64 values that no dtype holds together with {value}; give it another "
            "value in a dict"
        )
    return signed


def _pick(given: Any, layout: Layout, index: int, path: str) -> Any:
    own = layout_of(given)
    if own is None:
        return given
    if issubclass(own.kind, dict) and set(own.keys) <= {*layout.keys, *layout.names}:
        return given.get(layout.keys[index], given.get(layout.names[index]))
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
