"""`sleep`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from mploader.core import meter
from mploader.core.chunk import Chunk
from mploader.core.kernel import Elementwise
from mploader.core.node import SpecOf
from mploader.core.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Sleep(Elementwise):
    kind = "sleep"
    shown = ("microseconds",)
    affects_output = False

    microseconds: float

    @property
    def is_costly(self) -> bool:
        return True

    def spec(self, of: SpecOf) -> Any:
        return of(self.input)

    def apply(self, chunk: Chunk, scope: Scope) -> Chunk:
        slots = scope.run.meter.board.slots
        for tag in meter.tags(chunk.origins):
            slots[meter.ELEMENT] = tag
            time.sleep(self.microseconds / 1e6)
        return chunk
