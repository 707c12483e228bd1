"""`range`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core.chunk import Chunk
from mploader.core.columns import SCALARS, Dense
from mploader.core.node import Node, SpecOf
from mploader.core.scope import Request, Scope
from mploader.core.spec import Spec


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Range(Node):
    kind = "range"
    shown = ("start", "step", "count")

    count: int
    start: int = 0
    step: int = 1
    dtype: Any = np.int64

    @cached_property
    def indexed(self) -> bool:
        return True

    @cached_property
    def cardinality(self) -> int:
        return self.count

    def spec(self, of: SpecOf) -> Any:
        return Spec((), np.dtype(self.dtype))

    def get(self, request: Request, scope: Scope) -> Chunk:
        values = (request.indices * self.step + self.start).astype(self.dtype, copy=False)
        return Chunk(Dense(values, SCALARS), request.keys(scope), request.indices)
