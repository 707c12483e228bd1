"""`batch` and `padded_batch`, and counting the tokens and padding of batches for `Loader.stats()`."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.replay.members import combined, words_of
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.form import UNKNOWN_FORM, Form
from mploader.data.columns.padding import Mismatch, Padding
from mploader.data.columns.ragged_stack import ragged_batch_of, ragged_spec, stack_ragged
from mploader.data.columns.stack import as_record, stack, stack_all
from mploader.data.columns.types import (
    Column,
    Dense,
    Indices,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements.depth import with_whole_stack
from mploader.data.elements.spec import Spec
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.errors import ElementError
from mploader.functions.calls import failure_at
from mploader.graph import (
    Chunk,
    Context,
    Failure,
    Position,
    Reader,
    Request,
    Started,
    lineage,
    positions,
    then,
)
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.node import (
    HasSchema,
    Indexed,
    Node,
    SpecOf,
    Traits,
    known_spec,
    limit_of,
    schema_of,
    walk,
)
from mploader.graph.origins import name_origin

_WORTH_NO_COPY, _LEAST_SPARED_ROWS = 4, 1024

Counts = Indices | int
"""How many rows each batch has, or all of them."""


def each_count(counts: Counts, rows: int) -> Indices:
    return np.full(rows // counts, counts) if isinstance(counts, int) else counts


class Batch(Kernel, Indexed):
    """A batch that a failed element falls into fails as a whole."""

    kind = "batch"
    shown: ClassVar[tuple[str, ...]] = ("size", "drop_remainder")
    runs_in_lanes = True

    size: int
    drop_remainder: bool = False
    padding: Padding | None = None
    form: Form = UNKNOWN_FORM

    @property
    def traits(self) -> Traits:
        return Traits(costly=True, granule=self.size)

    @cached_property
    def cardinality(self) -> int:
        count = self.input.cardinality
        if count < 0:
            return count
        return count // self.size if self.drop_remainder else -(-count // self.size)

    def counts_needed(self, most: int | None) -> list[int | None]:
        return [most and most * self.size]

    @cached_property
    def gives_batches(self) -> bool:
        return self.size > 1 or self.input.gives_batches

    def spec(self, of: SpecOf) -> Any:
        return padded_spec(self.input, of, self.size if self.drop_remainder else None, self.padding)

    def check(self) -> None:
        if self.padding is not None:
            known_spec(self)

    def get(self, request: Request, context: Context) -> Started:
        firsts, limit = request.indices * self.size, limit_of(self.input.cardinality)
        counts: Counts = self.size
        if int(firsts.max()) + self.size <= limit:
            indices = (firsts[:, None] + np.arange(self.size)).ravel()
        else:
            counts = np.minimum(self.size, limit - firsts)
            ends = np.cumsum(counts)
            indices = np.repeat(firsts - (ends - counts), counts) + np.arange(ends[-1])
        keys = request.pass_keys
        wanted = Request(indices, keys if isinstance(keys, int) else np.repeat(keys, counts))
        return then(
            lambda chunk: self.group(chunk, counts, context), context.start(self.input, wanted)
        )

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while (available := (yield from reader.fill(self.size))) >= self.size:
            # Of a long chunk, only the batch that began in the one before needs to be copied.
            piece = reader.in_one_piece
            if piece < available and available > _WORTH_NO_COPY * self.size >= _LEAST_SPARED_ROWS:
                available = max(piece, self.size)
            yield self.group(reader.take(available - available % self.size), self.size, context)
        rest = reader.take(available)
        if rest.failures() or (len(rest) and not self.drop_remainder):
            yield self.group(rest, available, context)
        return None

    def group(self, chunk: Chunk, counts: Counts, context: Context) -> Chunk:
        together = partial(self._stack_many, counts=counts, context=context)
        return batches_of(self, context, chunk, counts, self._stack_one, together)

    def _stack_one(self, column: Column) -> Any:
        return stack(column, self.padding, self.form)

    def _stack_all(self, column: Column, size: int, context: Context) -> Column:
        batches = stack_all(column, size, self.padding, self.form)
        if self.padding is not None:
            count_batches(self, context, self.padding, column, size)
        return batches

    def _stack_many(self, column: Column, counts: Counts, context: Context) -> Column:
        if isinstance(counts, int):
            return self._stack_all(to_columns(column, keep_order=False), counts, context)
        cuts = [0, *(np.flatnonzero(np.diff(counts)) + 1).tolist(), len(counts)]
        parts, start = [], 0
        for first, end in pairwise(cuts):
            size = int(counts[first])
            stop = start + size * (end - first)
            part = to_columns(column.slice(start, stop), keep_order=False)
            parts.append(self._stack_all(part, size, context))
            start = stop
        return concat(parts)


class PaddedBatch(Batch):
    kind = "padded_batch"
    shown = ("size", "drop_remainder", "padding")


class RaggedBatch(Batch):
    kind = "ragged_batch"

    def spec(self, of: SpecOf) -> Any:
        spec = of(self.input)
        return spec and ragged_spec(spec, self.size if self.drop_remainder else None, self.form)

    def _stack_one(self, column: Column) -> Any:
        return ragged_batch_of(column, self.form)

    def _stack_all(self, column: Column, size: int, context: Context) -> Column:
        return stack_ragged(column, size, self.form)


class ListBatch(Batch):
    """Batches as lists of elements, for the user's own `collate`."""

    kind = "group"

    def spec(self, of: SpecOf) -> Any:
        return None

    def _stack_one(self, column: Column) -> Any:
        return as_list(column)

    def _stack_many(self, column: Column, counts: Counts, context: Context) -> Column:
        return RaggedColumn(column, offsets_of(each_count(counts, len(column))), as_arrays=False)


def form_of_nulls(node: Node) -> Form:
    """Only the schema of a table can tell what a field holds in a batch of nothing but nulls."""
    has_table = any(isinstance(each, HasSchema) for each in walk(node))
    try:
        return Form(schema_of(node)) if has_table else UNKNOWN_FORM
    except ElementError:  # To a schema, an Arrow map is one object, though `unbatch` can cut it.
        return UNKNOWN_FORM


def as_list(column: Column) -> list[Any]:
    return list(column.rows())


def batches_of(
    node: Node,
    context: Context,
    chunk: Chunk,
    counts: Counts,
    combine: Callable[[Column], Any],
    together: Callable[[Column], Column | None],
) -> Chunk:
    """Batches of so many rows each, as `combine` makes them.

    `together` makes the same batches at once, or declines with None. If it raises, they are made one
    by one to find which fail. If none does, the fault is its own, and its error is raised.
    """
    if isinstance(counts, int):
        firsts = np.arange(0, len(chunk), counts)
        located = positions.grouped(chunk.positions, counts)
    else:
        ends = np.cumsum(counts)
        firsts = ends - counts
        located = positions.spanning(chunk.positions, firsts, ends - 1)
    column, failed, unexplained, members = None, False, None, None
    try:
        column = None if chunk.failed else together(chunk.column)
    except (ElementError, RecursionError, MemoryError):
        pass  # These may come of batches that are each sound alone.
    except Exception as error:
        unexplained = error
    if column is None:
        parts = map(chunk.slice, firsts.tolist(), (firsts + counts).tolist())
        batches = [batch_of(node, context, part, combine) for part in parts]
        column, failed = Rows(batches), any(type(batch) is Failure for batch in batches)
    if unexplained is not None and not failed:
        raise unexplained
    if context.op(node).is_replayed:
        members = combined(words_of(chunk), each_count(counts, len(chunk)))
    made = Chunk.of(column, chunk.labels.take(firsts), located, failed, members)
    return lineage.of_groups(node, context, made, chunk, counts)


def batch_of(node: Node, context: Context, chunk: Chunk, combine: Any) -> Any:
    """The one batch that `combine` makes of a chunk's column, or the failure that prevents it."""
    batch = _combined(node, context, chunk, combine)
    if type(batch) is Failure and len(chunk) > 1:
        batch.costs_batch = True
    return batch


def _combined(node: Node, context: Context, chunk: Chunk, combine: Any) -> Any:
    if failures := list(chunk.failures().values()):
        failure = max(failures, key=lambda failure: failure.severity)
        fails_others = len(chunk) > 1 and not failure.fatal
        return failure.noting(f"which fails its batch of {len(chunk)}") if fails_others else failure
    try:
        return with_whole_stack(combine, chunk.column)
    except Mismatch as error:
        origin = chunk.origins[error.row]
        culprit, first = name_origin(origin), name_origin(chunk.origins[0])
        message = f"{error} ({culprit}, in the batch that starts with {first})"
        return failure_at(node, context, ElementError(message), origin)
    except Exception as error:
        return failure_at(node, context, error, chunk.origins[0])


def padded_spec(node: Node, of: SpecOf, size: int | None, padding: Padding | None) -> Any:
    """The spec of batches of a node's elements."""
    spec = of(node)
    if spec is None:
        return None
    if padding is not None and known_spec(node) is None:
        # The first element's sizes say nothing about the others'.
        spec = map_leaves(lambda leaf: leaf.with_shape((None,) * len(leaf.shape)), spec)
    return _batched_spec(spec, size, padding)


def _batched_spec(
    spec: Any, size: int | None, padding: Padding | None, path: str = "element"
) -> Any:
    layout = layout_of(spec)
    if layout is not None:
        return layout.build(
            _batched_spec(
                child, size, padding and padding.field(layout, i, path), layout.path(path, key)
            )
            for i, (key, child) in enumerate(zip(layout.keys, layout.children(spec), strict=True))
        )
    assert isinstance(spec, Spec)
    shape = spec.shape
    if padding is not None:
        limits = padding.limits(len(shape), path)
        shape = tuple(
            own if most is None else most for own, most in zip(shape, limits, strict=True)
        )
    dtype = spec.dtype if padding is None or not shape else padding.dtype_for(spec.dtype)
    return Spec((size, *shape), dtype, spec.sparse)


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


def stack_counting(
    node: Node, context: Context, padding: Padding | None, form: Form, column: Column
) -> object:
    column = to_columns(column, keep_order=False)
    batch = stack(column, padding, form)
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
