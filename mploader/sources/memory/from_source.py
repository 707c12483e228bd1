"""`from_source`: anything with `__len__` and `__getitem__`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.fingerprint import ContentHash, HasContentHash
from mploader.data.columns.copying import own_objects
from mploader.data.columns.types import PYTHON, Dense, Rows
from mploader.functions.awaiting import awaited
from mploader.functions.calls import call_each
from mploader.functions.draws import DrawWatch
from mploader.functions.read_faults import RaisingReadFaults
from mploader.functions.seeded_calls import Calls, detached, learn, reachable_from
from mploader.graph import Chunk, Context, Request
from mploader.graph.failure import preview
from mploader.graph.lineage import GroupSource
from mploader.graph.node import IndexedSource, Traits
from mploader.sources.memory.hashes import data_of, memory_hash
from mploader.sources.memory.packed_text import packed_if_long

_CONTAINERS = (list, tuple, dict, np.ndarray)


class FromSource(IndexedSource, HasContentHash):
    """Its `fn` is the source."""

    kind = "from_source"
    shown = ("count", "seed_globals")
    draws_order = False

    seed_globals: bool = False
    is_container: bool = False
    """The source hands out the very objects that it holds, so they must be copied."""

    @classmethod
    def of(cls, source: Any, seed_globals: bool, name: str | None) -> FromSource:
        return cls(
            fn=source,
            count=_length_of(source),
            seed_globals=seed_globals,
            is_container=isinstance(source, _CONTAINERS),
            name=name,
        )

    @property
    def traits(self) -> Traits:
        return Traits(random=self.seed_globals)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"label": self.label, "fn": packed_if_long(self.fn)}

    def content_hashes(self, brief: bool) -> list[ContentHash]:
        return [memory_hash(data_of(self.fn), self.label, brief)]

    def get(self, request: Request, context: Context) -> Chunk:
        indices = Chunk(Dense(request.indices, PYTHON), request.keys(context), request.indices)
        if type(self.fn) in _CONTAINERS:
            chunk = call_each(self, context, indices, self.fn.__getitem__)
        elif (together := self._read_together(indices, context)) is not None:
            return together
        else:
            chunk = Calls(self, context, self.fn.__getitem__).on(indices).results
        if self.is_container and not chunk.failed:
            return chunk.holding(own_objects(chunk.column))
        return chunk

    def _read_together(self, indices: Chunk, context: Context) -> Chunk | None:
        """By one call of `__getitems__`. A source that draws is read an element at a time."""
        many = getattr(self.fn, "__getitems__", None)
        if many is None or self.seed_globals:
            return None
        calls = Calls(self, context, partial(_read_one, self.fn))
        if calls.habits.draws_from or context.execution.limits.one_at_a_time:
            return calls.on(indices).results
        reachable, trouble = reachable_from(self, context), None
        watch = DrawWatch(reachable)
        try:
            with RaisingReadFaults():
                items = [awaited(many(indices.column.rows()))]
        except (Exception, SystemExit) as error:
            trouble = f"raised {type(error).__name__}: {error}"
        finally:
            drew = learn(calls.habits, watch, reachable)
        if not (trouble or (isinstance(items[0], (list, tuple)) and len(items[0]) == len(indices))):
            trouble = f"returned {preview(items[0])}, and not a list of {len(indices)}"
        if not (trouble or drew):
            return indices.holding(Rows(list(detached(items, ()))))
        chunk = calls.on(indices).results
        if trouble and not (chunk.failed or drew):
            call = f"__getitems__ of {self.label}"
            context.warn(call, f"{call} {trouble}. Those elements were read again, one at a time.")
        return chunk


class FromGroup(FromSource, GroupSource):
    """What `window` and `group_by_window` give to the user's function."""


def _length_of(source: Any) -> int:
    """An array of another library may have a shape in place of `__len__`."""
    kind, has_length = type(source).__name__, hasattr(source, "__len__")
    if not hasattr(source, "__getitem__"):
        lacking = "__getitem__" if has_length else "__len__ and __getitem__"
        raise TypeError(
            f"from_source needs {lacking}, which {kind} lacks; wrap it in a class that has both "
            "methods, or use from_generator for an iterable"
        )
    if has_length:
        return len(source)
    match getattr(source, "shape", None):
        case (int() | np.integer() as count, *_):
            return int(count)
    raise TypeError(
        f"from_source needs __len__, which {kind} lacks; add that method, or read it with "
        "Dataset.range(count).map(obj.__getitem__)"
    )


def _read_one(source: Any, index: int) -> Any:
    with suppress(NotImplementedError):  # As torch's base class has it.
        return source[index]
    (item,) = awaited(source.__getitems__([index]))
    return item
