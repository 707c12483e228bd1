"""`parse_example`, and what a feature of an Example is expected to be."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.arrow import as_objects
from mploader.data.columns.types import Array, offsets_of
from mploader.data.elements.ragged import Ragged
from mploader.errors import SourceError
from mploader.sources.formats.example.shared_layout import read_alike
from mploader.sources.formats.example.vectorised import FeatureValues, Unusual, read_together
from mploader.sources.formats.example.wire import BYTES, FLOATS, INTEGERS, NO_KIND, features_of

_KINDS = {BYTES: "bytes", FLOATS: "floats", INTEGERS: "integers"}
_DTYPES = {NO_KIND: object, BYTES: object, FLOATS: np.float32, INTEGERS: np.int64}
_LEAST_TOGETHER = 8
_ABSENT = FeatureValues(NO_KIND, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, object))


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """Tells `parse_example` the type and shape of one feature of a `tf.train.Example`.

    Args:
        dtype: A NumPy dtype of numbers, `bytes`, or `str` for text in UTF-8.
        shape: The shape of the feature in one record. `()` is a single value, and None is a list of
            any length.
        default: The value for a record that lacks the feature. Without a default, such a record is
            an error, unless `shape` is None.

    Examples:
        >>> from mploader import Feature, parse_example
        >>> record = bytes.fromhex("0a0d 0a0b 0a016e 1206 1a04 0a020708")  # {"n": [7, 8]}
        >>> schema = {"n": Feature("int64", 2), "weight": Feature("float64", default=1)}
        >>> parse_example([record], schema)
        {'n': array([[7, 8]]), 'weight': array([1.])}
    """

    dtype: Any
    shape: Any = ()
    default: Any = None

    def __post_init__(self) -> None:
        dtype = getattr(self.dtype, "as_numpy_dtype", self.dtype)  # As TensorFlow's have.
        dtype = np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
        if dtype.kind not in "biufOSU":
            raise TypeError(f"a feature holds integers, floats, bytes or str, not {dtype}")
        shape = [self.shape] if isinstance(self.shape, (int, np.integer)) else self.shape
        if shape is not None:
            shape = tuple(
                arguments.integer("a size in a feature's shape", size, least=0) for size in shape
            )
        vars(self).update(dtype=dtype, shape=shape)
        if self.default is not None:
            vars(self).update(default=_checked_default(self))


def _checked_default(feature: Feature) -> Array:
    given = np.array(feature.default, object if kind_of_feature(feature) == BYTES else None)
    if kind_of_feature(feature) == BYTES:
        texts = [value.encode() if isinstance(value, str) else value for value in given.flat]
        fits = all(isinstance(text, bytes) for text in texts)
        values = np.array(texts, object)
    else:
        fits = given.dtype.kind in "biuf" and (
            feature.dtype.kind == "f" or (given.astype(feature.dtype) == given).all()
        )
        values = given.ravel().astype(feature.dtype if fits else object)
    if fits and feature.shape is None:
        return values
    if not (fits and len(values) in (1, np.prod(feature.shape))):
        raise ValueError(
            f"the default {feature.default!r} is no {feature.dtype} of shape {feature.shape}"
        )
    return np.resize(values, int(np.prod(feature.shape)))


def kind_of_feature(feature: Feature) -> int:
    return (
        FLOATS if feature.dtype.kind == "f" else INTEGERS if feature.dtype.kind in "biu" else BYTES
    )


def as_features(schema: Any) -> dict[str, Feature]:
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"schema must map names to mploader.Feature, not be a {type(schema).__name__}"
        )
    return {name: _as_feature(name, given) for name, given in schema.items()}


def _as_feature(name: str, given: Any) -> Feature:
    if isinstance(given, Feature):
        return given
    if type(given).__name__ == "FixedLenFeature":
        return Feature(given.dtype, given.shape, given.default_value)
    if type(given).__name__ == "VarLenFeature":
        return Feature(given.dtype, None)
    raise TypeError(
        f"schema[{name!r}] must be an mploader.Feature, a FixedLenFeature or a VarLenFeature, not {given!r}"
    )


def parse_example(record: Any, schema: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Parses a serialized `tf.train.Example` into a dict of its features, without TensorFlow.

    Args:
        record: The bytes of one Example, as `from_tfrecord` gives them. Or a list or an array of
            them, which is faster, and gives a batch. In a batch, a feature of any length is a
            `Ragged`.
        schema: A dict from the names of the features to keep to their `Feature`. TensorFlow's
            `FixedLenFeature` and `VarLenFeature` work too. With None, each feature of a record is a
            one-dimensional array of int64, float32 or `bytes`.

    Examples:
        >>> from mploader import parse_example
        >>> parse_example(bytes.fromhex("0a0d 0a0b 0a016e 1206 1a04 0a020708"))
        {'n': array([7, 8])}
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
    if set(map(type, records)) == {bytes}:
        for read in (
            (read_alike, read_together) if len(records) >= _LEAST_TOGETHER else [read_alike]
        ):
            with suppress(Unusual, ValueError, IndexError):
                return read(records, wanted)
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
    if size is not None and len(wrong := (counts != size).nonzero()[0]):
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
