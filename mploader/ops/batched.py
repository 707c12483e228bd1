"""`map` and `filter` with `batched=True`: the user's function gets a run of rows at once."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from mploader.data.columns import unstack
from mploader.data.columns.convert import concat, to_columns
from mploader.data.columns.copying import own_arrays
from mploader.data.columns.form import NULL_ADVICE, Form, find_nulls, null_error, null_in
from mploader.data.columns.ragged_stack import ragged_batch_of, rows_by_form
from mploader.data.columns.types import SCALARS, Column, Dense, Indices, Rows
from mploader.data.elements.ragged import Ragged
from mploader.data.elements.structure import layout_of, map_leaves
from mploader.errors import ElementError, ElementTypeError
from mploader.functions.awaiting import awaited
from mploader.functions.calls import begin_call, failure_at, show_element
from mploader.functions.draws import watched
from mploader.functions.read_faults import RaisingReadFaults
from mploader.functions.seeded_calls import detached, reachable_from, refused_for_draws
from mploader.graph import Chunk, Context, Failure
from mploader.graph.failure import Severity, preview
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, Traits, schema_of
from mploader.ops.filter import Filter
from mploader.ops.map import Map
from mploader.sources.memory.tables import from_table_library


def form_for(node: Node, dense: Any) -> Form:
    """That of the elements of `node`, given the user's `dense`."""
    schema = schema_of(node)
    if isinstance(dense, bool):
        return Form(schema, dense)
    names = (dense,) if isinstance(dense, (str, int)) else tuple(dense)
    if schema is not None and (
        unknown := [name for name in names if name not in _names_in(schema)]
    ):
        raise ValueError(f"dense names {unknown[0]!r}, but the fields are {_names_in(schema)}")
    return Form(schema, names)


def _names_in(schema: Any) -> list[Any]:
    if (layout := layout_of(schema)) is None:
        return []
    below = [name for child in layout.children(schema) for name in _names_in(child)]
    return [*layout.keys, *getattr(layout.kind, "_fields", ()), *below]


class BatchedMap(Elementwise):
    kind = Map.kind
    shown = Map.shown
    seed_globals: ClassVar[bool] = False

    form: Form
    ignore_draws: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(batched=True)

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return _Calls(self, chunk, context, _as_rows).results()


class BatchedFilter(Filter):
    traits = Traits(keeps_elements=True, batched=True)
    form: Form
    ignore_draws: bool = False

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        verdicts = _Calls(self, chunk, context, _as_mask).results()
        column = verdicts.column
        kept = np.flatnonzero(
            column.array if isinstance(column, Dense) else list(map(bool, column.rows()))
        )
        chunk = chunk.failing(verdicts.failures())
        return chunk if len(kept) == len(chunk) else chunk.take(kept)


def _as_rows(result: Any) -> Column:
    """Copies arrays, which may be views of those that the function fills again at its next call."""
    return own_arrays(unstack.slices(map_leaves(from_table_library, result)))


def _with_own_lists(result: list[Any], run: Any) -> Any:
    """The one result. Rows that are items of a list are copied here, if the function holds them."""
    return detached(result, (run,)) if _has_lists(result[0]) else result[0]


def _has_lists(value: Any) -> bool:
    layout = layout_of(value)
    return type(value) is list if layout is None else any(map(_has_lists, layout.children(value)))


def _as_mask(result: Any) -> Column:
    mask = np.asarray(result)
    if mask.ndim != 1 or mask.dtype.kind in "USV":
        raise ElementTypeError("it is not one truth value for each row")
    return Dense(mask.astype(bool), SCALARS)


class _Calls:
    """Halves a run for which the function fails, down to the rows that fail alone."""

    def __init__(
        self,
        node: BatchedMap | BatchedFilter,
        chunk: Chunk,
        context: Context,
        read: Callable[[Any], Column],
    ) -> None:
        self._node, self._form, self._read = node, node.form, read
        self._chunk, self._context = chunk, context
        self._done: list[tuple[Indices, Column]] = []
        self._failures = 0

    def results(self) -> Chunk:
        node, context, chunk = self._node, self._context, self._chunk
        if node.ignore_draws:
            return self._results()
        habits, reachable = context.op(node).timer.habits, reachable_from(node, context)
        is_first, habits.is_known = not habits.is_known, True
        results, drawn = watched(self._results, reachable, is_first)
        if drawn:
            return refused_for_draws(node, context, chunk, drawn, "with batched=True")
        return results

    def _results(self) -> Chunk:
        self._done, self._failures = [], 0
        chunk, failures = self._chunk, self._chunk.failures()
        rows = np.arange(len(chunk))
        rows = np.delete(rows, list(failures)) if failures else rows
        column = to_columns(chunk.without_failures().column)
        for row, failure in failures.items():
            self._fail(row, failure)
        if nulls := find_nulls(column, self._form):
            for index, path in nulls.items():
                self._fail(rows[index], self._failure(ElementError(null_error(path)), rows[index]))
            sound = np.delete(np.arange(len(rows)), list(nulls))
            column, rows = to_columns(column.take(sound)), rows[sound]
        for indices in rows_by_form(column, self._form) if len(rows) else ():
            is_all = len(indices) == len(rows)
            self._run(column, indices, rows if is_all else rows[indices])
        show_element(self._context)
        result = concat([part for _, part in self._done])
        if len(self._done) > 1:
            result = result.take(np.argsort(np.concatenate([rows for rows, _ in self._done])))
        return chunk.holding(result, self._failures > 0)

    def _failure(self, error: BaseException, row: Any, *shown: Any) -> Failure:
        return failure_at(self._node, self._context, error, self._chunk.origins[row], *shown)

    def _fail(self, row: Any, failure: Failure) -> None:
        self._done.append((np.array([row]), Rows([failure])))
        self._failures += 1

    def _run(self, column: Column, indices: Indices, rows: Indices) -> None:
        """On the `indices` of `column`, which are these `rows` of the chunk."""
        begin_call(self._context, np.array([self._chunk.labels.origin(int(rows[0]))]))
        try:
            # A copy, so that what the function changes reaches neither a second try nor the output.
            own = own_arrays(column) if len(indices) == len(column) else column.take(indices)
            run = ragged_batch_of(own, self._form)
            del own  # It would count as a holder of the function's results.
            with RaisingReadFaults():
                result = [self._node.fn(*run) if type(run) is tuple else self._node.fn(run)]
            awaited(result[0])
        except BaseException as error:
            failure = self._failure(error, rows[0])
        else:
            outcome = self._checked(_with_own_lists(result, run), rows)
            if not isinstance(outcome, Failure):
                self._done.append((rows, outcome))
                return
            failure = outcome
        if len(rows) == 1:
            self._fail(rows[0], self._explained(failure, column.take(indices).rows()[0]))
            return
        before, half = (self._failures, len(self._done)), len(rows) // 2
        self._run(column, indices[:half], rows[:half])
        self._run(column, indices[half:], rows[half:])
        if self._failures == before[0]:
            del self._done[before[1] :]
            if failure.severity is Severity.ELEMENT:
                failure = failure.noting(
                    f"in a run of {len(rows):,} rows, though on neither half of it. With "
                    "batched=True, the function must treat each row by itself"
                )
                failure.severity = Severity.FATAL
            for row in rows:
                self._fail(row, failure)

    def _checked(self, result: Any, rows: Indices) -> Column | Failure:
        """A wrong number of rows is a fault of the function, so no `ignore_errors` may hide it."""
        try:
            if len(column := self._read(result)) == len(rows):
                return column
            fault = f"it returned {len(column):,}"
            fault += ". For the rows of a Ragged, call its rows()" * (
                len(column) == len(Ragged._fields)
            )
        except (TypeError, ValueError) as error:
            fault = f"it returned {preview(result)}: {error}"
        message = (
            f"{self._node.label} got {len(rows):,} row(s), and must return as many, but {fault}"
        )
        failure = self._failure(ElementError(message), rows[0])
        failure.severity = Severity.FATAL
        return failure

    def _explained(self, failure: Failure, element: Any) -> Failure:
        failure = failure.noting(f"on input {preview(element)}")
        if isinstance(failure.error, TypeError) and (path := null_in(element, self._form, True)):
            return failure.noting(f"where {path} is null; if that is the cause, {NULL_ADVICE}")
        return failure
