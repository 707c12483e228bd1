"""Running what a user's function returns for an element: an iterable, or an inner dataset."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mploader.checkpoint.fingerprint import InnerIdentity, ValueHash
from mploader.checkpoint.position_shapes import COUNT, fits, optional
from mploader.checkpoint.replay.checks import Check, refusal
from mploader.checkpoint.replay.expanded import inside, members_inside
from mploader.checkpoint.replay.members import hash_in
from mploader.checkpoint.replay.record import EXPANSION, unwrapped
from mploader.data.columns.types import Rows
from mploader.errors import CheckpointError
from mploader.functions.calls import failure_at
from mploader.functions.collector import Collector, DrewUnseeded, Seeds
from mploader.functions.draws import GLOBALS_LOCK, DrawWatch
from mploader.functions.seeded_calls import learn, reachable_from, spare
from mploader.graph import lineage, positions
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context
from mploader.graph.cursor import Chunks, Pause, Reader, Reading
from mploader.graph.failure import Failure, Severity
from mploader.graph.kernel import Kernel, Transformed
from mploader.graph.node import Node, Pipeline, Traits
from mploader.graph.origins import has_location
from mploader.graph.positions import Position, Positions
from mploader.order import seeding

_CHECK_SHAPE = optional([COUNT, optional(COUNT), optional(COUNT)])


class Expansion(Kernel):
    """Within an element's expansion, the position is a count of items, or as `InnerIdentity` says."""

    traits = Traits(expands=True, unbounded=True)
    replays: ClassVar[bool] = True
    numbers_items: ClassVar[bool] = False
    """Whether errors should name the item, as the source element, and not the input."""
    is_seeded: ClassVar[bool] = True
    """If not, its function does not draw, or sees to its own seeds."""

    inner_rules: Callable[[Node], Node] | None = None
    """In a run that goes by an earlier format's rules, it gives inner datasets those too."""

    @property
    def replay_kind(self) -> str | None:
        """None if its positions have no checks."""
        return EXPANSION if self.replays else None

    def call(self, element: Any) -> Any:
        return self.fn(*element) if type(element) is tuple else self.fn(element)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        if inner is not None and self._expected(inner) and not (yield from reader.fill()):
            yield Chunk.of_failure(refusal(f"the input of {self.label}"), None)
        while chunk := (yield from reader.read()):
            again = spare(chunk, context.op(self).timer.habits) if self.is_seeded else None
            seeds_all, first = again is None or not self.traits.may_run_early, 0
            while True:
                seeds = (
                    ExpansionSeeds(self, context, chunk, seeds_all) if self.is_seeded else Seeds()
                )
                output = Collector(self, chunk, context, seeds, again is not None)
                try:
                    yield from self._expand_rows(output, first, context, inner)
                    break
                except DrewUnseeded:
                    assert again is not None
                    chunk, (first, inner) = again(), output.undelivered
                finally:
                    output.leave()
            inner = None
            yield Pause.BUSY  # However many elements expand to nothing, the reader gets a say.
        return None

    def _expand_rows(
        self, output: Collector, first: int, context: Context, inner: Position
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
        self, output: Collector, row: int, element: Any, context: Context, inner: Position
    ) -> Reading[Failure | None]:
        """Gives what comes of one element. Returns the failure that cut that short, if any."""
        expected = None if inner is None else self._expected(inner)
        if type(element) is Failure and (element.fatal or expected is None):
            return element
        if expected is not None and expected[0] != hash_in(output.words[row]):
            return refusal(f"the input of {self.label}")
        try:
            output.begin(row, inner)
            result = self.call(element)
            if output.faults.noted:
                output.faults.check()
            is_dataset = isinstance(result, Pipeline)
            if not is_dataset and inner is None:
                yield from output.add(row, result)
            elif not (is_dataset or fits(inner, COUNT)):
                return self._other_dataset("it was a Dataset")
            elif not (is_dataset or (yield from output.add_rest(row, result, inner, expected))):
                return self._other_items()
        except BaseException as error:
            if output.suspended:  # We are being closed; anything else came from the user's code.
                raise
            cause = output.faults.take() or error
            if self.numbers_items:
                return failure_at(
                    self, context, cause, context.execution.clock.heartbeat.read().element
                )
            return failure_at(self, context, cause, output.source.origins[row], element)
        if is_dataset:
            yield from output.flush()
            return (yield from self._dataset(output, row, result._node, context, unwrapped(inner)))
        return None

    def _expected(self, inner: Position) -> Any:
        """The check in a loaded position. One that is damaged matches nothing."""
        expected = Check(self.label, inner).expected
        return expected if fits(expected, _CHECK_SHAPE) else [-1, None, None]

    def _other_items(self) -> Failure:
        return refusal(f"what the function of {self.label} gives")

    def _other_dataset(self, how: object) -> Failure:
        return refusal(f"what the function of {self.label} gives ({how})")

    def _misfit(self, identity: InnerIdentity, error: CheckpointError) -> Failure:
        """Files are a source, which must stay. Any other dataset is only what the function has made."""
        if all(isinstance(each, ValueHash) for each in identity.content_hashes):
            return self._other_dataset(error)
        message = (
            f"the state does not fit what the function of {self.label} returns: {error}. A dataset of "
            f"files must stay as it was; put new ops after {self.kind}, and not inside it"
        )
        return Failure(CheckpointError(message), Severity.FATAL)

    def _dataset(
        self, output: Collector, row: int, node: Node, context: Context, inner: Position
    ) -> Reading[Failure | None]:
        chunk, word = output.source, output.words[row]
        if node.has_lanes:
            message = "an inner dataset cannot have lanes; call lanes() last, on the outer one"
            return failure_at(self, context, ValueError(message), chunk.origins[row], fatal=True)
        node = node if self.inner_rules is None else self.inner_rules(node)
        identity = InnerIdentity.of(node)
        try:
            start = identity.position_in(node, inner)
        except CheckpointError as error:
            return self._misfit(identity, error)

        def as_own(piece: Chunk) -> Chunk:
            origins = np.where(has_location(piece.origins), piece.origins, chunk.origins[row])
            own = partial(identity.wrap, piece.positions)
            located = partial(_in_dataset, output.kind, chunk.positions, row, word, own)
            members = members_inside(word, piece) if context.op(self).is_replayed else None
            if self.numbers_items and context.execution.has_lineage:  # Its input only counts.
                return Chunk.of(piece.column, piece.labels, located, piece.failed, members)
            made = Chunk(piece.column, piece.keys, origins, located, piece.failed, members)
            return lineage.of_inner(self, context, made, piece, chunk.labels.origin(row))

        with context.inside(self, node, int(chunk.keys[row])).read(node, start) as reader:
            while (yield from reader.fill()):
                yield as_own(reader.take(reader.available))
        return None


def _in_dataset(
    kind: str | None,
    outer: Positions,
    parent: int,
    word: Any,
    own: Positions,
    row: int,
    after: bool,
) -> Position:
    if kind is None:
        return [outer(parent, False), own(row, after)]
    return inside(kind, outer, parent, word, own(row, after))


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
