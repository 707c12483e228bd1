"""`from_source`: anything with `__len__` and `__getitem__`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mploader.core import randomness
from mploader.core.calls import call_each
from mploader.core.chunk import Chunk
from mploader.core.columns import PYTHON, Dense, Rows
from mploader.core.node import Node
from mploader.core.ownership import own_objects
from mploader.core.scope import Request, Scope


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FromSource(Node):
    kind = "from_source"
    shown = ("count", "seed_globals")

    source: Any
    count: int
    seed_globals: bool = False
    is_container: bool = False
    """The source hands out the very objects that it holds, so they must be copied."""

    @classmethod
    def of(cls, source: Any, seed_globals: bool, name: str | None) -> FromSource:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise TypeError(
                f"from_source needs __len__ and __getitem__, which {type(source).__name__} lacks; "
                "use from_generator for an iterable"
            )
        return cls(
            source=source,
            count=len(source),
            seed_globals=seed_globals,
            is_container=isinstance(source, (list, tuple, dict, np.ndarray)),
            name=name,
        )

    @property
    def function(self) -> Any:
        return self.source

    @property
    def is_random(self) -> bool:
        return self.seed_globals

    @cached_property
    def indexed(self) -> bool:
        return True

    @cached_property
    def cardinality(self) -> int:
        return self.count

    def get(self, request: Request, scope: Scope) -> Chunk:
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(scope), request.indices)
        read = self.source.__getitem__
        if self.seed_globals:
            return randomness.call_seeded(self, scope, indices, read)
        read_many = getattr(self.source, "__getitems__", None)
        if read_many is not None and not scope.run.careful:
            # If this fails, reading one at a time finds the element that is to blame.
            with suppress(Exception):
                items = read_many(indices.column.rows())
                if isinstance(items, (list, tuple)) and len(items) == len(indices):
                    return indices.holding(Rows(list(items)))
        chunk = call_each(self, scope, indices, lambda _: read)
        if self.is_container and not chunk.failed:
            return chunk.holding(own_objects(chunk.column))
        return chunk
