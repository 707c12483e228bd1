"""The first half of `pack`: checking sequences, ending them with a separator, and cutting them."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from mploader.columns.convert import to_columns
from mploader.columns.stack import to_array
from mploader.columns.types import (
    ARRAYS,
    Array,
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    as_ragged,
    offsets_of,
)
from mploader.elements.structure import Layout
from mploader.errors import ElementError, ElementTypeError
from mploader.graph import Chunk, Context, Position, Reader
from mploader.graph.blame.failure import preview
from mploader.graph.cursor import only
from mploader.graph.expansion import Expansion
from mploader.graph.kernel import Transformed, expanded
from mploader.graph.node import Node

Sequences = dict[Any, RaggedColumn]

_NUMERIC = "biuf"
_UNCUT = 1 << 62


def describing_value(key: Any) -> int | None:
    """For a field that describes tokens and so holds none, its value at a separator."""
    if key == "token_type_ids":
        return 0
    return 1 if isinstance(key, str) and key.endswith("_mask") else None


def pieces_of(node: Node, length: int | None, separator: Any, name: str) -> Node:
    """Without a `length`, each sequence is one piece, and its fields must be equally long."""
    op, most = _Pieces if separator is None else _SeparatedPieces, length or _UNCUT
    cut = partial(_cut, most, separator)
    return op(inputs=(node,), fn=cut, length=most, separator=separator, name=name)


class _Pieces(Expansion):
    kind = "pack pieces"
    length: int
    separator: Any

    def call(self, element: Any) -> Any:
        return self.fn(element)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while chunk := (yield from reader.read()):
            if inner is None and (sequences := self._sound(chunk.column)) is not None:
                yield self._cut_all(chunk, sequences)
            else:
                yield from super().transform(Reader(only(chunk)), context, inner)
            inner = None
        return None

    def _sound(self, column: Column) -> Sequences | None:
        """The rows field by field, if all are sound and have the same fields and dtypes."""
        try:
            sequences = ragged_fields(to_columns(column))
            if sequences is not None and not any(map(_has_untyped_row, sequences.values())):
                check_keys("separator", self.separator, sequences.keys())
                sequences = {k: _separated(k, f, self.separator) for k, f in sequences.items()}
            else:
                rows = [_arrays(row, self.separator) for row in column.rows()]
                sequences = ragged_fields(to_columns(Rows(rows)))
        except Exception:
            return None  # Row by row, the one at fault is found.
        if sequences is not None and self.length == _UNCUT:
            first, *others = sequences.values()
            if not all(np.array_equal(first.offsets, other.offsets) for other in others):
                return None
        return sequences

    def _cut_all(self, chunk: Chunk, sequences: Sequences) -> Chunk:
        """The values stay where they are, and only get more offsets."""
        counts, rows = -(-longest(sequences) // self.length), np.arange(len(chunk))
        parents = np.repeat(rows, counts)
        starts = (np.arange(len(parents)) - offsets_of(counts)[parents]) * self.length
        fields = []
        for field in sequences.values():
            lengths = np.clip(np.diff(field.offsets)[parents] - starts, 0, self.length)
            fields.append(RaggedColumn(field.values, offsets_of(lengths)))
        pieces = Record(Layout(dict, tuple(sequences)), fields, len(parents))
        return expanded(chunk, pieces, rows, counts)


class _SeparatedPieces(_Pieces):
    shown = ("separator",)


def _has_untyped_row(field: RaggedColumn) -> bool:
    return field.dense.dtype == float and not np.diff(field.offsets).all()


def longest(sequences: Sequences) -> Indices:
    """For each row, the length of its longest field."""
    lengths: Indices = np.max([np.diff(field.offsets) for field in sequences.values()], axis=0)
    return lengths


def _separator_of(key: Any, separator: Any) -> Any:
    described = describing_value(key)
    if isinstance(separator, dict):
        is_of_input = key in ("attention_mask", "token_type_ids") and "input_ids" in separator
        return separator.get(key, described if is_of_input else None)
    return separator if separator is None or described is None else described


def as_value_of(key: Any, dtype: np.dtype[Any], what: str, value: Any) -> Array:
    """A separator or a padding value, in the dtype of a field that can hold it."""
    scalar = np.asarray(value).astype(dtype)
    if dtype.kind != "f" and scalar.item() != value:
        raise ElementError(f"{what} {value!r} does not fit {_called(key)}, which holds {dtype}")
    return scalar


def check_keys(what: str, given: Any, keys: Collection[Any]) -> None:
    if isinstance(given, dict) and (unknown := [key for key in given if key not in keys]):
        has = "are bare sequences" if None in keys else f"have only {list(keys)}"
        raise ElementError(f"{what} names {unknown[0]!r}, but the elements {has}")


def _called(key: Any) -> str:
    return "the element" if key is None else f"field {key!r}"


def _separated(key: Any, field: RaggedColumn, separator: Any) -> RaggedColumn:
    if (value := _separator_of(key, separator)) is None:
        return field
    values = field.dense.array
    scalar = as_value_of(key, values.dtype, "the separator", value)
    values = np.insert(values, field.offsets[1:], scalar, axis=0)
    return RaggedColumn(Dense(values, ARRAYS), field.offsets + np.arange(len(field.offsets)))


def _arrays(element: Any, separator: Any) -> dict[Any, Array]:
    """A sequence as a dict of arrays. A bare one has the key None."""
    fields = element if isinstance(element, Mapping) else {None: element}
    check_keys("separator", separator, fields.keys())
    arrays = {}
    for key, value in fields.items():
        array = to_array(value) if type(value) is list else None
        if array is None and not isinstance(value, tuple):
            array = np.asarray(value)
        if array is None or not array.ndim or array.dtype.kind not in _NUMERIC:
            raise ElementTypeError(
                "pack needs numeric sequences or dicts of them, "
                f"but {_called(key)} is {preview(value)}"
            )
        if (last := _separator_of(key, separator)) is not None:
            if array.shape == (0,) and array.dtype == float:  # As NumPy makes of an empty list.
                array = np.empty(0, np.asarray(last).dtype)
            last = as_value_of(key, array.dtype, "the separator", last)
            array = np.insert(array, len(array), last, axis=0)
        arrays[key] = array
    return arrays


def _cut(length: int, separator: Any, element: Any) -> list[dict[Any, Array]]:
    arrays = _arrays(element, separator)
    lengths = {key: len(array) for key, array in arrays.items()}
    if length == _UNCUT and len(set(lengths.values())) > 1:
        raise ElementError(
            f'mode="concatenate" cuts all fields at the same places, but their lengths are {lengths}'
        )
    starts = range(0, max(lengths.values(), default=0), length)
    return [{key: array[i : i + length] for key, array in arrays.items()} for i in starts]


def ragged_fields(column: Column) -> Sequences | None:
    fields: dict[Any, Column] = {None: column}
    if isinstance(column, Record) and column.layout.kind is dict:
        fields = dict(zip(column.layout.keys, column.fields, strict=True))
    sequences = {}
    for key, field in fields.items():
        ragged = as_ragged(field)
        if ragged is None or ragged.dense.dtype.kind not in _NUMERIC:
            return None
        sequences[key] = ragged
    return sequences or None


def sequences_in(chunk: Chunk) -> Sequences | None:
    """Its pieces field by field, if none has failed and all have the same fields and dtypes."""
    return None if chunk.failed else ragged_fields(to_columns(chunk.column))
