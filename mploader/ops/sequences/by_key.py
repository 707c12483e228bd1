"""`group_by_window`."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mploader.checkpoint.position_shapes import COUNT, fits, list_of, optional
from mploader.data.columns.types import Column
from mploader.errors import ElementError, ElementTypeError
from mploader.functions.awaiting import awaited
from mploader.graph import Context, Position, lineage
from mploader.graph.node import Pipeline
from mploader.ops.batch import as_list
from mploader.ops.sequences.gathering import Done, Gathering
from mploader.ops.sequences.sizes_and_groups import Labelling
from mploader.ops.unique import as_key
from mploader.sources.memory.from_source import FromGroup


class _Label(NamedTuple):
    is_text: bool
    """First, so that labels sort even if some keys are numbers and some are not."""
    key: int | str
    size: int


class AssignKey(Labelling):
    kind = "group_by_window"
    shown = ("window_size",)

    size: int | Callable[..., Any]

    @property
    def window_size(self) -> int | None:
        return self.size if isinstance(self.size, int) else None

    def label_of(self, *element: Any) -> _Label:
        if isinstance(key := as_key(self.fn(*element)), bytes):
            raise ElementTypeError("a key cannot be bytes; decode it")
        size = self.size if isinstance(self.size, int) else operator.index(awaited(self.size(key)))
        if size < 1:
            raise ElementError(f"the window size for key {key!r} must be at least 1, not {size}")
        return _Label(isinstance(key, str), key if isinstance(key, str) else int(key), size)


class KeyGroups(Gathering):
    """Makes `(key, list of elements)`. It saves `Done` as a list of `[label, number]`."""

    kind = "groups by key"
    called = AssignKey.kind
    joins = lineage.Join.GROUP

    def position_shape(self, position: Position) -> Any:
        return [self.input, COUNT, optional(list_of(_is_pair))]

    def size_of(self, label: _Label) -> int:
        return label.size

    def combine(self, context: Context, label: _Label, column: Column) -> Any:
        return label.key, as_list(column)

    def saver(self) -> Any:
        return _as_pairs

    def loaded(self, saved: list[Any]) -> Done:
        return {label and _Label(*label): end for label, end in saved}


def _as_pairs(done: Done) -> list[Any]:
    return [[label and list(label), end] for label, end in done.items()]


def _is_pair(pair: Any) -> bool:
    def is_plain(part: Any) -> bool:
        return isinstance(part, (int, str))

    return fits(pair, [lambda label: label is None or fits(label, [is_plain] * 3), COUNT])


def reduce_group(
    dataset: type[Pipeline], fn: Callable[..., Any], key: Any, items: list[Any]
) -> Any:
    return fn(key, dataset(FromGroup.of(items, False, "group")))
