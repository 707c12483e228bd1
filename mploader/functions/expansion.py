"""Running what a user's function returns for an element: an iterable, or an inner dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from types import WrapperDescriptorType
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.fingerprint import InnerIdentity
from mploader.checkpoint.position_shapes import COUNT, fits, optional
from mploader.data.columns.types import Rows
from mploader.data.elements.copying import IMMUTABLE, own, own_rows
from mploader.data.elements.sizes import size_of
from mploader.errors import CheckpointError, ElementTypeError
from mploader.functions.calls import failure_at
from mploader.functions.draws import GLOBALS_LOCK, DrawWatch
from mploader.functions.seeded_calls import learn, reachable_from, spare
from mploader.graph import positions
from mploader.graph.chunk import Chunk
from mploader.graph.chunk_sizing import CHUNK_ELEMENTS, STEP_SECONDS
from mploader.graph.context import Context
from mploader.graph.cursor import Chunks, Pause, Reader, Reading
from mploader.graph.failure import Failure, Severity
from mploader.graph.heartbeat import BEAT, ELEMENT, NEXT_ORIGIN, tags
from mploader.graph.kernel import Kernel, Transformed, expanded
from mploader.graph.node import Node, Pipeline, Traits
from mploader.graph.origins import has_location
from mploader.graph.positions import Position
from mploader.order import seeding


class Expansion(Kernel):
    """Within an element's expansion, the position is a count of items, or as `InnerIdentity` says."""

    traits = Traits(expands=True, unbounded=True)
    numbers_items: ClassVar[bool] = False
    """Whether errors should name the item, as the source element, and not the input."""
    is_seeded: ClassVar[bool] = True
    """If not, its function does not draw, or sees to its own seeds."""

    inner_rules: Callable[[Node], Node] | None = None
    """In a run that goes by an earlier format's rules, it gives inner datasets those too."""

    def call(self, element: Any) -> Any:
        return self.fn(*element) if type(element) is tuple else self.fn(element)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        while chunk := (yield from reader.read()):
            again = spare(chunk, context.op(self).timer.habits) if self.is_seeded else None
            seeds_all, first = again is None or not self.traits.may_run_early, 0
            while True:
                seeds = (
                    ExpansionSeeds(self, context, chunk, seeds_all) if self.is_seeded else Seeds()
                )
                output = _Collector(chunk, context, self.numbers_items, seeds, again is not None)
                try:
                    yield from self._expand_rows(output, first, context, inner)
                    break
                except _DrewUnseeded:
                    assert again is not None
                    chunk, (first, inner) = again(), output.undelivered
                finally:
                    seeds.leave()
            inner = None
            yield Pause.BUSY  # However many elements expand to nothing, the reader gets a say.
        return None

    def _expand_rows(
        self, output: _Collector, first: int, context: Context, inner: Position
    ) -> Chunks:
        chunk = output.source
        for row, element in enumerate(chunk.column.rows()[first:], first):
            failure = yield from self._expand(output, row, element, context, inner)
            if failure is not None:
                yield from output.flush()
                failed = chunk.slice(row, row + 1).holding(Rows([failure]), failed=True)
                yield failed.at(positions.listed(failed.positions, positions.fixed(None)))
            inner = None
            if output.due():
                yield from output.flush()
        yield from output.flush()

    def _expand(
        self, output: _Collector, row: int, element: Any, context: Context, inner: Position
    ) -> Reading[Failure | None]:
        """Gives what comes of one element. Returns the failure that cut that short, if any."""
        if type(element) is Failure:
            return element
        try:
            output.begin(row, inner)
            result = self.call(element)
            if not (isinstance(result, Pipeline) or fits(inner, optional(COUNT))):
                return self._misfit("it returned a Dataset then, and does not now")
            if type(result) in (list, tuple):
                yield from output.add_list(row, result, inner or 0)
            elif not isinstance(result, Pipeline):
                yield from output.add_iterator(row, iterate(result), inner or 0)
        except BaseException as error:
            if output.suspended:  # We are being closed; anything else came from the user's code.
                raise
            if self.numbers_items:
                return failure_at(
                    self, context, error, context.execution.clock.heartbeat.read().element
                )
            return failure_at(self, context, error, output.source.origins[row], element)
        if isinstance(result, Pipeline):
            yield from output.flush()
            return (yield from self._dataset(output.source, row, result._node, context, inner))
        return None

    def _misfit(self, difference: str) -> Failure:
        message = f"the state does not fit what the function of {self.label} returns: {difference}"
        return Failure(CheckpointError(message), Severity.FATAL)

    def _dataset(
        self, chunk: Chunk, row: int, node: Node, context: Context, inner: Position
    ) -> Reading[Failure | None]:
        if node.has_lanes:
            message = "an inner dataset cannot have lanes; call lanes() last, on the outer one"
            return failure_at(self, context, ValueError(message), chunk.origins[row], fatal=True)
        node = node if self.inner_rules is None else self.inner_rules(node)
        outer, identity = positions.within(chunk.positions, row), InnerIdentity.of(node)
        try:
            start = identity.position_in(node, inner)
        except CheckpointError as error:
            return self._misfit(str(error))

        def as_own(piece: Chunk) -> Chunk:
            origins = np.where(has_location(piece.origins), piece.origins, chunk.origins[row])
            located = positions.listed(outer, partial(identity.wrap, piece.positions))
            return Chunk(piece.column, piece.keys, origins, located, piece.failed)

        with context.inside(self, node, int(chunk.keys[row])).read(node, start) as reader:
            while (yield from reader.fill()):
                yield as_own(reader.take(reader.available))
        return None


def iterate(result: Any) -> Iterator[Any]:
    try:
        iterator: Iterator[Any] = iter(result)
    except TypeError:
        if isinstance(result, Iterable) and not isinstance(result, np.ndarray):
            raise
        raise ElementTypeError(
            f"the function must return a Dataset or an iterable, not {type(result).__name__}"
        ) from None
    is_built_in = isinstance(getattr(type(iterator), "__iter__", None), WrapperDescriptorType)
    return iterator if is_built_in else only_next(iterator)


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """`for` and `islice` would call `iter` on it, which sends some iterators back to their start."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


class Seeds:
    """For a function that is suspended between its items. This one leaves the generators alone."""

    is_entered = False

    def enter(self, row: int) -> None:
        """To begin on a row, or to go on with it."""

    def leave(self) -> bool:
        """Returns whether what was made since the first `enter` must be made again."""
        return False


class ExpansionSeeds(Seeds):
    """Gives the element that is being expanded generator states of its own.

    The user's code runs between `enter` and `leave`. Outside, the generators are as they were.
    """

    def __init__(self, node: Node, context: Context, chunk: Chunk, seeds_all: bool) -> None:
        self._entropy, self._keys = context.function_entropy(node), chunk.keys
        self._habits, self._reachable = context.op(node).timer.habits, reachable_from(node, context)
        self._seeds_all = seeds_all
        # A source's generator may drain a queue. Then it must not be run again on suspicion, nor
        # keep the thread that fills the queue from drawing.
        self._may_have_effects = not node.traits.may_run_early
        self._watch: DrawWatch | None = None
        self._words: list[list[int]] = []
        self._states: dict[str, Any] = {}
        self._row = -1

    def enter(self, row: int) -> None:
        if self._watch is None:
            seeds_all = self._seeds_all or not self._habits.is_known
            names = None if seeds_all else self._habits.draws_from
            self._locks = bool(self._habits.draws_from) and not self._may_have_effects
            if self._locks:
                GLOBALS_LOCK.acquire()
            self._watch, self.is_entered = DrawWatch(self._reachable, names), True
        if row != self._row:
            self._row, self._states = row, {}
        if self._watch.seeded:
            self._words = self._words or seeding.seed_words(self._entropy, self._keys, 3).tolist()
            self._watch.seed(self._words[row], self._states)

    def leave(self) -> bool:
        watch, self._watch, self.is_entered = self._watch, None, False
        if watch is None:
            return False
        try:
            for name in watch.drawn_since_seeded():
                self._states[name] = watch.seeded[name].generator.state()
            if self._may_have_effects:
                return bool(watch.end())
            return learn(self._habits, watch, self._reachable)
        finally:
            if self._locks:
                GLOBALS_LOCK.release()


class _DrewUnseeded(Exception):
    """The items that have not been delivered must be made again."""


class _Collector:
    """Gathers the items of several elements' iterables into chunks of bounded time and size."""

    def __init__(
        self,
        source: Chunk,
        context: Context,
        numbers_items: bool,
        seeds: Seeds,
        can_repeat: bool,
    ) -> None:
        self.source = source
        self.undelivered: tuple[int, Position] = 0, None
        """The row, and the position in its expansion, from which nothing has been given out."""
        self._seeds, self._can_repeat = seeds, can_repeat
        self._numbers_items = numbers_items
        self._limits, self._chunk_bytes = context.execution.limits, context.chunk_bytes
        self._words = context.execution.clock.heartbeat.words
        self._copies = context.execution.copies_objects
        self._tags = tags(source.origins)
        self._restart()

    def _restart(self) -> None:
        self.suspended = False
        self._items: list[Any] = []
        self._runs: list[tuple[int, int, int]] = []
        self._room = self._limits.elements(CHUNK_ELEMENTS)
        self._deadline = perf_counter() + STEP_SECONDS

    def _allow_for(self, item: Any) -> None:
        self._room = min(self._room, max(1, self._chunk_bytes // size_of(item)))

    def begin(self, row: int, inner: Position, item: int = 0) -> None:
        """Before the user's code runs for a row, of which what precedes `inner` is not wanted."""
        if not self._seeds.is_entered:
            self.undelivered = self._runs[0][:2] if self._runs else (row, inner)
        self._seeds.enter(row)
        self._words[ELEMENT] = item * NEXT_ORIGIN if self._numbers_items else self._tags[row]

    def due(self) -> bool:
        return len(self._items) >= self._room or perf_counter() > self._deadline

    def flush(self) -> Chunks:
        self.suspended = True
        if self._seeds.leave() and self._can_repeat:
            raise _DrewUnseeded
        if self._items:
            rows, firsts, counts = np.array(self._runs).T
            chunk = expanded(self.source, Rows(self._items), rows, counts, firsts)
            if self._numbers_items:
                chunk.origins = np.arange(firsts[0], firsts[0] + len(chunk))
            yield chunk
        elif self.due():
            yield Pause.BUSY
        self._restart()

    def add_list(self, row: int, items: Any, start: int) -> Chunks:
        while start < len(items):
            self._allow_for(items[start])
            piece = list(items[start : start + max(1, self._room - len(self._items))])
            self._items += own_rows(piece)
            self._runs.append((row, start, len(piece)))
            start += len(piece)
            if self.due():
                yield from self.flush()

    def add_iterator(self, row: int, iterator: Iterator[Any], start: int) -> Chunks:
        words, copies = self._words, self._copies
        word, step = (ELEMENT, NEXT_ORIGIN) if self._numbers_items else (BEAT, 1)
        for skipped, _ in enumerate(islice(iterator, start), 1):
            words[word] += step
            if self.due():
                yield from self.flush()
                self.begin(row, start, skipped)
        while True:
            items, deadline = self._items, self._deadline
            before = len(items)
            try:
                for item in iterator:
                    # Generators often fill and yield the same array or dict again and again.
                    items.append(own(item) if copies and type(item) not in IMMUTABLE else item)
                    words[word] += step
                    if len(items) & 63 == 1:
                        self._allow_for(item)
                    if len(items) >= self._room or perf_counter() > deadline:
                        break
                else:
                    return
            finally:
                self._runs.append((row, start, len(items) - before))
            start += len(items) - before
            yield from self.flush()
            self.begin(row, start, start)
