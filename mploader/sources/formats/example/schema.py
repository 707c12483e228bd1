"""What a feature of an Example is expected to be."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Array
from mploader.sources.formats.example.wire import BYTES, FLOATS, INTEGERS


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """A feature for `parse_example`. `shape=None` means any length.

    `dtype` is a NumPy dtype of numbers, `bytes`, or `str` for UTF-8. A record that lacks the feature
    gets `default`. With none, that is an error, unless any length will do.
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
