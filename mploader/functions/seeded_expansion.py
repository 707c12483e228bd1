"""Seeding for a function that gives many items for one element, and is suspended in between."""

from typing import Any

from mploader.functions.draws import GLOBALS_LOCK, DrawWatch
from mploader.functions.seeded_calls import learn, reachable_from
from mploader.graph.chunk import Chunk
from mploader.graph.context import Context
from mploader.graph.node import Node
from mploader.order import seeding


class Seeds:
    """Leaves the generators alone."""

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
