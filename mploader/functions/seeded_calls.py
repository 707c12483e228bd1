"""Calling a user's function so that each result depends on its element alone.

Two things would break that: draws from generators, and results that the function still holds and
later changes. The first call guards against both. After it, they are looked for once a chunk. If one
is found, the chunk is run again with seeding or copying, which then stays on.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.copying import built_rows, spare_of
from mploader.data.columns.types import Array, Dense, Record, Rows
from mploader.data.elements.copying import IMMUTABLE, own_rows, plain_copy
from mploader.data.elements.sharing import is_held, is_new_view
from mploader.data.elements.structure import types_of
from mploader.errors import FunctionError
from mploader.functions.awaiting import awaited, has_unawaited
from mploader.functions.calls import Function, call_each, failure_at
from mploader.functions.draws import GLOBALS_LOCK, DrawWatch, Reachable, seeder
from mploader.graph.chunk import Chunk, join
from mploader.graph.context import Context, Request
from mploader.graph.failure import Failure
from mploader.graph.kernel import Elementwise
from mploader.graph.look_ahead import Started, then
from mploader.graph.measuring.op_timing import Habits
from mploader.graph.node import Node
from mploader.order import seeding

Again = Callable[[], Chunk]
"""Gives a chunk anew, as it was before a function could change its elements."""

_SURE_TRUTH = frozenset({bool, np.bool_, int, str, bytes, list, type(None), Failure})
_NOT_THE_USERS = frozenset({"inputs", "identity", "name"})


def reachable_from(node: Node, context: Context) -> Reachable:
    """Looked for once in a worker, and else once an epoch, since the user may replace them."""
    memo, clock = context.op(node).memo, context.execution.clock
    if (known := memo.get(Reachable)) is None or known[0] is not clock:
        names = [field.name for field in fields(node) if field.name not in _NOT_THE_USERS]
        known = memo[Reachable] = clock, Reachable({name: getattr(node, name) for name in names})
    return known[1]


def spare(chunk: Chunk, habits: Habits) -> Again | None:
    """None if a copy would cost more than seeding. The first call is always worth one."""
    column = spare_of(chunk.column)
    if column is None and not habits.is_known:
        column = Rows(own_rows(chunk.column.rows()))
    return None if column is None else partial(_from_spare, chunk.holding(column, chunk.failed))


def _from_spare(chunk: Chunk) -> Chunk:
    """It may be needed once more."""
    return chunk.holding(Rows(own_rows(chunk.column.rows())), chunk.failed)


def learn(habits: Habits, watch: DrawWatch, reachable: Reachable) -> bool:
    """Ends the watch. Returns whether its calls drew from something that had not been seeded."""
    habits.draws_from.update(watch.drawn_since_seeded())
    drawn, was_known = watch.end(), habits.is_known
    habits.draws_from.update(drawn)
    habits.is_known = True
    return (not was_known and reachable.look_again()) or bool(drawn)


def refused_for_draws(
    node: Node, context: Context, chunk: Chunk, drawn: list[str], how: str
) -> Chunk:
    """In place of a chunk whose calls cannot be seeded, and drew from the generators `drawn`."""
    name = drawn[0] if "." not in drawn[0].removeprefix("numpy.") else f"a generator, {drawn[0]}"
    error = FunctionError(
        f"{node.label} drew from {name}, which cannot be seeded for each element {how}, so its "
        "results would differ from run to run. Use random_map, and draw from the generator that "
        "it passes. If the draws do not affect the results, pass ignore_draws=True."
    )
    origin = (chunk.without_failures() or chunk).origins[0]
    failure = failure_at(node, context, error, origin, fatal=True)
    return chunk.holding(Rows([failure] * len(chunk)), True)


class Called(NamedTuple):
    inputs: Chunk
    """The elements, with what the function has changed in them."""
    results: Chunk


class Calls:
    """Those of one op. Subclasses may give each attempt a function of its own."""

    def __init__(self, node: Node, context: Context, fn: Function, unpack: bool = True) -> None:
        self.node, self.context, self.fn, self._unpack = node, context, fn, unpack
        self.habits = context.op(node).timer.habits
        self._seeds_all = getattr(node, "seed_globals", False)

    def function_for(self, chunk: Chunk, is_repeat: bool) -> Function:
        return self.fn

    def on(self, chunk: Chunk, again: Again | None = None) -> Called:
        """As `call_each`. Without `again`, it keeps a copy of the elements, or else takes care."""
        if chunk.failed and not len(chunk.without_failures()):
            return Called(chunk, chunk)
        if self.habits.is_known or len(chunk) <= 1:
            return self._settled(chunk, again or spare(chunk, self.habits))
        # Most functions show their habits at once, so that one call with all seeds finds them.
        cut = next(row for row in range(len(chunk)) if row not in chunk.failures()) + 1
        first = chunk.slice(0, cut)
        head = self._settled(first, spare(first, self.habits))
        rest = again and (lambda: again().slice(cut, len(chunk)))
        tail = self.on(chunk.slice(cut, len(chunk)), rest)
        return Called(*(join(pair) for pair in zip(head, tail, strict=True)))

    def _settled(self, chunk: Chunk, again: Again | None) -> Called:
        is_repeat = False
        while len(chunk):
            called, is_sound = self._attempt(chunk, is_repeat, takes_care=again is None)
            if is_sound or again is None:
                return called
            chunk, is_repeat = again().at(chunk.positions), True
        return Called(chunk, chunk)

    def _attempt(self, chunk: Chunk, is_repeat: bool, takes_care: bool) -> tuple[Called, bool]:
        habits, reachable = self.habits, reachable_from(self.node, self.context)
        fn, given = self.function_for(chunk, is_repeat), list[list[Any]]()
        rows = chunk.holding(Rows(built_rows(chunk.column, given)), chunk.failed)
        if habits.returns_held or takes_care:
            fn = partial(call_and_copy if habits.returns_held else call_and_detach, fn)
        unpack = self._unpack and not isinstance(chunk.column, Dense)
        seeds_all = takes_care or self._seeds_all or not habits.is_known
        with GLOBALS_LOCK if self._seeds_all or habits.draws_from else nullcontext():
            watch = DrawWatch(reachable, None if seeds_all else habits.draws_from)
            try:
                if watch.seeded:
                    seed = seeder(watch.seeded) if habits.is_known else watch.seed
                    fn = partial(_seeding, fn, seed, self._seed_words(chunk))
                results = call_each(self.node, self.context, rows, fn, unpack)
            finally:
                is_sound = not learn(habits, watch, reachable)
        kinds = types_of(results.column.rows())
        is_plain = kinds <= IMMUTABLE
        if not is_plain and has_unawaited(results.column.rows(), kinds):
            results = call_each(self.node, self.context, results, awaited, unpack=False)
            kinds = types_of(results.column.rows())
        if not (is_plain or habits.returns_held or takes_care) and is_held(
            results.column.rows(), given, kinds
        ):
            habits.returns_held = True
            if len(chunk) == 1:
                results = results.holding(Rows(plain_copy(results.column.rows())), results.failed)
            is_sound = is_sound and len(chunk) == 1
        # Structures are built once, so that what the function has changed in one stays changed.
        return Called(rows if type(chunk.column) is Record else chunk, results), is_sound

    def _seed_words(self, chunk: Chunk) -> Iterator[list[int]]:
        node, context = self.node, self.context
        entropy = context.entropy(node, None) if self._seeds_all else context.function_entropy(node)
        words: list[list[int]] = seeding.seed_words(
            entropy, chunk.without_failures().keys, 3
        ).tolist()
        return iter(words)


def _seeding(fn: Function, seed: Function, words: Iterator[list[int]], *element: Any) -> Any:
    seed(next(words))
    return fn(*element)


def call_and_copy(fn: Function, *element: Any) -> Any:
    return plain_copy(fn(*element))


def call_and_detach(fn: Function, *element: Any) -> Any:
    return detached([fn(*element)], element)


def detached(results: list[Any], element: tuple[Any, ...]) -> Any:
    """The one result, copied if its function still holds it. The caller must hold only the list."""
    is_own = is_new_view(results, element) or not is_held(results, [list(element)])
    return results[0] if is_own else plain_copy(results[0])


class Calling(Elementwise):
    """An op that calls the user's function on each element."""

    def call_on(self, chunk: Chunk, context: Context, again: Again | None) -> Chunk:
        raise NotImplementedError

    def apply(self, chunk: Chunk, context: Context) -> Chunk:
        return self.call_on(chunk, context, None)

    def get(self, request: Request, context: Context) -> Started:
        again, started = (
            partial(context.fetch, self.input, request),
            context.start(self.input, request),
        )
        return then(lambda chunk: self.call_on(chunk, context, again), started)


def _fetched_again(node: Node, context: Context, chunk: Chunk) -> Chunk:
    """A chunk that a cursor over an indexed node has given, whose positions are its indices."""
    indices = [chunk.positions(row, False) for row in range(len(chunk))]
    return context.fetch(node, Request(np.array(indices, np.int64), context.pass_key))


def test_each(
    node: Node, context: Context, chunk: Chunk, predicate: Function
) -> tuple[Chunk, Array]:
    """The chunk with the predicate's failures in it, and its verdicts. Failures count as true."""
    again = partial(_fetched_again, node.input, context, chunk) if node.input.indexed else None
    chunk, verdicts = Calls(node, context, predicate).on(chunk, again)
    kinds = types_of(values := verdicts.column.rows())
    if kinds in ({bool}, {np.bool_}):
        return chunk, np.frombuffer(bytes(values) if bool in kinds else b"".join(values), bool)
    if not kinds <= _SURE_TRUTH:
        # Asking for the truth of an array raises, which must count against its element.
        verdicts = call_each(node, context, verdicts, bool, unpack=False)
    truth = np.fromiter(map(bool, verdicts.column.rows()), bool, len(chunk))
    return chunk.failing(verdicts.failures()), truth
