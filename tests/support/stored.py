"""Elements of every kind that a store holds."""

import dataclasses
import datetime
import decimal
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from mploader import Ragged


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Sample:
    text: str
    ids: object


def ramp(n, *shape, dtype=np.int32):
    return (np.arange(int(np.prod(shape))) + n).astype(dtype).reshape(shape)


KINDS = {
    "int": lambda n: n,
    "huge int": lambda n: n << 61,
    "float": lambda n: n / 3 if n % 7 else float("nan"),
    "bool": lambda n: n % 3 == 0,
    "text": lambda n: "é" * (n % 5),
    "bytes": lambda n: bytes(n % 4),
    "none": lambda n: None,
    "optional": lambda n: ramp(n, 2) if n % 3 else None,
    "scalar": np.uint16,
    "numpy text": lambda n: np.str_("x" * (n % 3)),
    "numpy time": lambda n: np.datetime64(n, "D"),
    "no axes": lambda n: np.array(n, np.float16),
    "fixed": lambda n: ramp(n, 2, 3),
    "masks": lambda n: ramp(n, 3) % 2 == 0,
    "empty": lambda n: ramp(n, 2, 0),
    "ragged": lambda n: ramp(n, n % 4, 2, dtype=np.uint8),
    "images": lambda n: ramp(n, n % 3, n % 4 + 1, 3),
    "ranks": lambda n: ramp(n, *[2] * (n % 3)),
    "odd dtypes": lambda n: (ramp(n, 2, dtype=">i4"), ramp(n, 2, dtype=np.complex64)),
    "structured": lambda n: np.array([(n, [1.5, 2])], [("a", "i2"), ("b", "f4", (2,))]),
    "objects": lambda n: np.array(["a" * (n % 3), None][: n % 3], object),
    "list": lambda n: list(range(n % 4)),
    "nested list": lambda n: [[n] * i for i in range(n % 3)],
    "list of dicts": lambda n: [{"box": ramp(n, 4), "name": "x"}] * (n % 3),
    "dict": lambda n: {"b": n, "a": {"c": str(n), 1: (n, [0.5])}},
    "empty structures": lambda n: ({}, (), []),
    "ordered": lambda n: OrderedDict(b=n, a=n),
    "key order": lambda n: {"a": 1, "b": 2} if n % 2 else {"b": 2, "a": 1},
    "counts": lambda n: {f"w{n + i}": i for i in range(n % 3)},
    "odd keys": lambda n: {b"x": n, (1, 2): "y", 0.5: None},
    "classes": lambda n: Pair(Sample(str(n), ramp(n, n % 3)), Ragged(ramp(n, 3), ramp(0, 2))),
    "times": lambda n: (datetime.date.fromordinal(n + 1), datetime.timedelta(n)),
    "decimal": lambda n: decimal.Decimal(n),
    "mixed": lambda n: [n, float(n), str(n), None, (n,), np.int8(1), ramp(n, 1)][n % 7],
    "changing": lambda n: {"x": n if n < 280 else "late"},
}


def everything(n):
    return {name: make(n) for name, make in KINDS.items()}
