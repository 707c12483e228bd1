"""`from_source`: anything with `__len__` and `__getitem__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from mploader.columns.copying import own_objects
from mploader.columns.types import PYTHON, Dense
from mploader.graph import Chunk, Context, Request
from mploader.graph.node import IndexedSource, Traits
from mploader.graph.user_calls import call_each, call_seeded, call_together
from mploader.sources.memory.packed_text import packed_if_long


class FromSource(IndexedSource):
    """Its `fn` is the source."""

    kind = "from_source"
    shown = ("count", "seed_globals")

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
            fn=source,
            count=len(source),
            seed_globals=seed_globals,
            is_container=isinstance(source, (list, tuple, dict, np.ndarray)),
            name=name,
        )

    @property
    def traits(self) -> Traits:
        return Traits(random=self.seed_globals)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"label": self.label, "fn": packed_if_long(self.fn)}

    def get(self, request: Request, context: Context) -> Chunk:
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        read = self.fn.__getitem__
        if self.seed_globals:
            return call_seeded(self, context, indices, read)
        read_many = getattr(self.fn, "__getitems__", None)
        if read_many is not None:
            return call_together(self, context, indices, read_many, read)
        chunk = call_each(self, context, indices, read)
        if self.is_container and not chunk.failed:
            return chunk.holding(own_objects(chunk.column))
        return chunk
