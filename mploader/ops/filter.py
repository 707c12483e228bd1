"""`filter`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mploader.core.calls import Function, test_each
from mploader.core.chunk import Chunk
from mploader.core.kernel import Kernel
from mploader.core.node import SpecOf
from mploader.core.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Filter(Kernel):
    kind = "filter"

    predicate: Function

    @property
    def function(self) -> Any:
        return self.predicate

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        chunk, verdicts = test_each(self, scope, chunk, self.predicate)
        kept = np.flatnonzero(verdicts)
        return chunk if len(kept) == len(chunk) else chunk.take(kept)
