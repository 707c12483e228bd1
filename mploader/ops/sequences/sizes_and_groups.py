"""Workers work out each element's size or group, and it travels beside the element."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import Column, Record, Rows
from mploader.data.elements.structure import Layout
from mploader.errors import ChoiceNeeded, ElementTypeError
from mploader.functions.awaiting import awaited
from mploader.functions.seeded_calls import Again, Calling, Calls
from mploader.graph import Chunk, Context, Failure
from mploader.graph.failure import preview


class Labelling(Calling):
    """Makes `(label, element)` of each element."""

    def label_of(self, *element: Any) -> Any:
        raise NotImplementedError

    def size_of(self, element: tuple[Any, ...]) -> float:
        """For an op whose function measures elements."""
        if self.fn is len and isinstance(element[0], Mapping):
            raise ChoiceNeeded(
                "len would count the keys of this dict. Pass a function that measures one of its "
                'fields, such as mploader.text.token_count or lambda row: len(row["audio"])'
            )
        return _as_size(self.fn(*element))

    def call_on(self, chunk: Chunk, context: Context, again: Again | None) -> Chunk:
        chunk, labels = Calls(self, context, self.label_of).on(chunk, again)
        pairs = Record(Layout(tuple, (0, 1)), [labels.column, chunk.column], len(chunk))
        return chunk.holding(pairs).failing(labels.failures())


def unlabelled(chunk: Chunk, of_failures: Any) -> tuple[Chunk, list[Any]]:
    """The elements, and their labels."""
    pairs = to_columns(chunk.column)
    elements: Column
    if isinstance(pairs, Record):
        labels, elements = pairs.fields[0].rows(), pairs.fields[1]
    else:
        rows = [(of_failures, row) if type(row) is Failure else row for row in pairs.rows()]
        labels, elements = [row[0] for row in rows], Rows([row[1] for row in rows])
    return chunk.holding(elements, chunk.failed), labels


def _as_size(value: Any) -> float:
    """What a user's function returned, as a Python number."""
    try:
        return operator.index(value)
    except TypeError:
        is_one = hasattr(value, "__float__") and not getattr(value, "shape", ())
    if not is_one or math.isnan(size := float(value)):
        awaited(value)
        raise ElementTypeError(f"a size must be a number, not {preview(value)}")
    return size
