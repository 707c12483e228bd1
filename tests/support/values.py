"""Reading a dataset, and turning its elements into what `==` can compare."""

import dataclasses
import json
from itertools import islice

import numpy as np

from mploader import Loader


def exact(value):
    """Plain data that is equal only for the same structure, types, shapes and bytes."""
    kind = type(value).__name__
    if isinstance(value, (np.ndarray, np.generic)):
        content = exact(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, str(value.dtype), value.shape, content
    if isinstance(value, dict):
        return kind, [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [exact(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, exact(vars(value))
    if hasattr(value, "toarray"):
        return kind, exact(value.toarray())
    if kind == "Tensor":
        return kind, str(value.dtype), tuple(value.shape), value.tolist()
    return kind, repr(value)


def plain(value):
    """Nested lists of Python values, to compare with a model."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def read(dataset, workers, limit=None, **options):
    with Loader(dataset, workers, **options) as loader:
        return list(islice(loader, limit))


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))
