"""Counting the tokens and the padding that an op makes, for `Loader.stats()`."""

import numpy as np

from mploader.data.columns.convert import to_columns
from mploader.data.columns.padding import Padding
from mploader.data.columns.stack import as_record, stack
from mploader.data.columns.types import Column, Dense, Indices, RaggedColumn, Record, Rows
from mploader.data.elements.structure import layout_of
from mploader.graph import Context
from mploader.graph.node import Node


def count_tokens(node: Node, context: Context, tokens: int, capacity: int) -> None:
    totals = context.op(node).timer.payer.totals
    totals.tokens += tokens
    totals.padding += capacity - tokens


def count_batches(
    node: Node, context: Context, padding: Padding, column: Column, size: int
) -> None:
    """For a column that has been padded in batches of `size`. Its first field of sequences counts."""
    if found := _sequences(column, padding):
        lengths, width = found[0].reshape(-1, size), found[1]
        capacity = lengths.max(axis=1).sum() * size if width is None else lengths.size * width
        count_tokens(node, context, int(lengths.sum()), int(capacity))


def stack_counting(node: Node, context: Context, padding: Padding | None, column: Column) -> object:
    column = to_columns(column, keep_order=False)
    batch = stack(column, padding)
    if padding is not None:
        count_batches(node, context, padding, column, len(column))
    return batch


def _sequences(column: Column, padding: Padding) -> tuple[Indices, int | None] | None:
    """Their lengths, and the one that they are padded to if that is fixed."""
    if isinstance(column, Rows) and layout_of(column.items[0]) is not None:
        column = as_record(column.items, "") or column
    if isinstance(column, Record):
        fields = enumerate(column.fields)
        found = (_sequences(field, padding.field(column.layout, i, "")) for i, field in fields)
        return next(filter(None, found), None)
    if isinstance(column, RaggedColumn):
        lengths = np.diff(column.offsets)
    elif isinstance(column, Dense) and len(column.shape) > 1:
        lengths = np.full(len(column), column.shape[1])
    elif isinstance(column, Rows) and all(
        type(item) is list or getattr(item, "shape", ()) for item in column.items
    ):
        lengths = np.array([len(i) if type(i) is list else i.shape[0] for i in column.items])
    else:
        return None
    rank = 1 if np.ndim(padding.shapes) == 0 else len(padding.shapes)
    return lengths, padding.limits(rank, "")[0] if rank else None
