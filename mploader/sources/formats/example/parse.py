"""`parse_example`."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mploader.data.columns.text import as_objects
from mploader.data.columns.types import Array, offsets_of
from mploader.data.elements.ragged import Ragged
from mploader.errors import SourceError
from mploader.sources.formats.example.schema import Feature, as_features, kind_of_feature
from mploader.sources.formats.example.vectorised import FeatureValues, Unusual, read_together
from mploader.sources.formats.example.wire import BYTES, FLOATS, INTEGERS, NO_KIND, features_of

_KINDS = {BYTES: "bytes", FLOATS: "floats", INTEGERS: "integers"}
_DTYPES = {NO_KIND: object, BYTES: object, FLOATS: np.float32, INTEGERS: np.int64}
_LEAST_TOGETHER = 8
_ABSENT = FeatureValues(NO_KIND, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, object))


def parse_example(record: Any, schema: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The features of a serialized `tf.train.Example`, or of a list or an array of them.

    With no schema, each is a one-dimensional array of int64, float32 or `bytes`. With a schema, it
    is as its `Feature` says. In a batch, a feature of any length is a `Ragged`.

    >>> record = bytes.fromhex("0a0d 0a0b 0a016e 1206 1a04 0a020708")
    >>> parse_example(record)
    {'n': array([7, 8])}
    >>> parse_example([record], {"n": Feature("int64", 2), "weight": Feature("float64", default=1)})
    {'n': array([[7, 8]]), 'weight': array([1.])}
    """
    is_array = isinstance(record, np.ndarray) and record.dtype.kind in "OS"
    if is_array or isinstance(record, (list, tuple)):
        return _parse(record.tolist() if is_array else record, schema, True)
    if schema is None:
        return {name: values for name, (_, values) in features_of(_checked(record)).items()}
    fields = _parse([record], schema, False).items()
    return {name: field.values if type(field) is Ragged else field[0] for name, field in fields}


def _checked(record: Any) -> Any:
    try:
        return memoryview(record)
    except TypeError:
        raise TypeError(
            f"parse_example needs bytes, or a batch of them, not {type(record).__name__}"
        ) from None


def _parse(records: Sequence[Any], schema: Any, is_batch: bool) -> dict[str, Any]:
    features = None if schema is None else as_features(schema)
    where = "record {} of the batch".format if is_batch else "the record".format
    found = _read(records, features, where)
    if features is None:
        features = {name: Feature(_DTYPES[found[name].kind], None) for name in sorted(found)}
    return {
        name: _field(name, feature, found.get(name, _ABSENT), len(records), where)
        for name, feature in features.items()
    }


def _read(
    records: Sequence[Any], wanted: Collection[str] | None, where: Any
) -> dict[str, FeatureValues]:
    if len(records) >= _LEAST_TOGETHER and set(map(type, records)) == {bytes}:
        with suppress(Unusual, ValueError, IndexError):
            return read_together(records, wanted)
    parts = defaultdict[str, list[tuple[int, int, Array]]](list)
    for row, record in enumerate(records):
        try:
            features = features_of(_checked(record))
        except SourceError as error:
            raise SourceError(str(error).replace("the record", where(row), 1)) from None
        for name, (kind, values) in features.items():
            if wanted is None or name in wanted:
                parts[name] += [(kind, row, values)] if kind != NO_KIND else []
    return {name: _joined(name, each, where) if each else _ABSENT for name, each in parts.items()}


def _joined(name: str, parts: list[tuple[int, int, Array]], where: Any) -> FeatureValues:
    kinds, rows, arrays = zip(*parts, strict=True)
    for kind, row in zip(kinds, rows, strict=True):
        if kind != kinds[0]:
            raise SourceError(
                f"feature {name!r} holds {_KINDS[kinds[0]]} in {where(rows[0])}, "
                f"but {_KINDS[kind]} in {where(row)}"
            )
    return FeatureValues(
        kinds[0], np.array(rows), np.array(list(map(len, arrays))), np.concatenate(arrays)
    )


def _field(name: str, feature: Feature, found: FeatureValues, count: int, where: Any) -> Any:
    kind, rows, counts, values = found
    if kind not in (NO_KIND, expected := kind_of_feature(feature)):
        raise SourceError(
            f"feature {name!r} holds {_KINDS[kind]} in {where(rows[0])}, "
            f"and the schema asks for {_KINDS[expected]}"
        )
    size = None if feature.shape is None else math.prod(feature.shape)
    if size is not None and len(wrong := np.flatnonzero(counts != size)):
        raise SourceError(
            f"feature {name!r} has {counts[wrong[0]]} value(s) in {where(rows[wrong[0]])}, and its shape "
            f"{feature.shape} takes {size}; for any length, pass shape=None"
        )
    if expected != BYTES:
        values = _as_dtype(name, values, feature.dtype)
    if len(rows) < count:
        if feature.default is None and size is not None:
            missing = np.setdiff1d(np.arange(count), rows)[0]
            raise SourceError(
                f"{where(missing)} has no feature {name!r}; give it a default to allow that"
            )
        counts, values = _with_default(found._replace(values=values), feature.default, count)
    if feature.dtype.kind == "U":
        values = as_objects([value.decode() for value in values])
    return (
        Ragged(values, offsets_of(counts))
        if size is None
        else values.reshape(count, *feature.shape)
    )


def _as_dtype(name: str, values: Array, dtype: np.dtype[Any]) -> Array:
    """uint64 is stored as the int64 of the same bits."""
    cast = values.astype(dtype, copy=False)
    if dtype.kind != "f" and dtype.itemsize < 8 and (lost := cast != values).any():
        raise SourceError(
            f"feature {name!r} has the value {values[lost][0]}, which does not fit {dtype}"
        )
    return cast


def _with_default(found: FeatureValues, default: Array | None, count: int) -> tuple[Array, Array]:
    default = found.values[:0] if default is None else default
    counts, is_given = np.full(count, len(default)), np.zeros(count, bool)
    counts[found.rows], is_given[found.rows] = found.counts, True
    is_given, values = np.repeat(is_given, counts), np.empty(counts.sum(), found.values.dtype)
    values[is_given], values[~is_given] = found.values, np.tile(default, count - len(found.rows))
    return counts, values
