"""`range`."""

from typing import Any

import numpy as np

from mploader.data.columns.types import SCALARS, Dense
from mploader.data.elements.spec import Spec
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, SpecOf


class Range(IndexedSource):
    kind = "range"
    shown = ("start", "step", "count")

    start: int = 0
    step: int = 1
    dtype: Any = np.int64

    def spec(self, of: SpecOf) -> Any:
        return Spec((), np.dtype(self.dtype))

    def get(self, request: Request, context: Context) -> Chunk:
        values = (request.indices * self.step + self.start).astype(self.dtype, copy=False)
        return Chunk.of(Dense(values, SCALARS), request.labels(context))
