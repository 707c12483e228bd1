"""Seeding the generators that a user's function draws from, and only those.

Seeding them all takes 20 microseconds an element, while seeing that none has moved takes 10 for a
whole chunk. So calls are watched. When a generator moves, the caller makes those calls again with
that generator seeded, and it is seeded from then on. The values are those of always seeding.
"""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from mploader.functions.captured_generators import Captured, captured_generators
from mploader.functions.generators import GLOBALS, Kept, global_generators, kept, torch_has_drawn
from mploader.order.hashing import Keys

GLOBALS_LOCK = threading.RLock()
"""The global generators are one per process, whichever thread uses them."""
# The thread that held it at a fork is not in the child. The threading module does the same.
os.register_at_fork(after_in_child=GLOBALS_LOCK._at_fork_reinit)  # type: ignore[attr-defined]

T = TypeVar("T")

_WORD = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15


class Reachable:
    """The generators that some of the user's objects can draw from in this process, by name."""

    def __init__(
        self, roots: Mapping[str, Any], wanted: Callable[[Captured], bool] | None = None
    ) -> None:
        self._roots, self._wanted = roots, wanted
        self.held: dict[str, Kept] = {}
        self.look_again()

    def look_again(self) -> bool:
        """Returns whether it found a new one, such as a function makes at its first call."""
        known = self.held
        found = filter(self._wanted, captured_generators(self._roots))
        self.held = {each.path: kept(each.generator) for each in found}
        return not self.held.keys() <= known.keys()

    def now(self) -> dict[str, Kept]:
        return global_generators() | self.held


def seeder(generators: Mapping[str, Kept]) -> Callable[[Sequence[int]], None]:
    """Seeds them from three words. Each gets another seed, or equal kinds would run in step."""
    plan = [
        (each.generator.seed, GLOBALS.index(name), 0)
        if name in GLOBALS
        else (each.generator.seed, 0, (zlib.crc32(name.encode()) + 1) * _ODD)
        for name, each in generators.items()
    ]

    def seed(words: Sequence[int]) -> None:
        for seed_one, word, offset in plan:
            seed_one((words[word] + offset) & _WORD)

    return seed


class DrawWatch:
    """Covers a stretch of calls. `seeded` names the generators that the caller will seed."""

    def __init__(self, reachable: Reachable, seeded: Iterable[str] | None = ()) -> None:
        """With None, it will seed them all."""
        self._generators = generators = reachable.now()
        names = generators if seeded is None else seeded
        self.seeded = {name: generators[name] for name in names if name in generators}
        self._before = {name: each.snapshot() for name, each in generators.items()}
        self._marks: dict[str, Any] = {}

    def seed(self, words: Sequence[int], states: Mapping[str, Any] | None = None) -> None:
        """Seeds those that it should, or gives them earlier `states`, and notes where they stand."""
        with GLOBALS_LOCK:
            seeder(self.seeded)(words)
            for name, state in (states or {}).items():
                self.seeded[name].generator.restore(state)
        self._marks = {name: each.generator.mark() for name, each in self.seeded.items()}

    def drawn_since_seeded(self) -> list[str]:
        return [n for n, mark in self._marks.items() if self.seeded[n].generator.mark() != mark]

    def drawn(self) -> list[str]:
        """The generators that have moved without having been seeded."""
        moved = [
            name
            for name, each in self._generators.items()
            if name not in self.seeded and each.generator.mark() != self._before[name][0]
        ]
        is_new = "torch" not in self._generators and "torch" in global_generators()
        return [*moved, "torch"] if is_new and torch_has_drawn() else moved

    def end(self) -> list[str]:
        """Puts the generators back as they were, and returns those that were `drawn`."""
        drawn = self.drawn()
        if drawn or self.seeded:
            with GLOBALS_LOCK:
                for name in self._before.keys() & {*self.seeded, *drawn}:
                    self._generators[name].generator.restore(self._before[name][1])
        return drawn


def watched(work: Callable[[], T], reachable: Reachable, is_first: bool) -> tuple[T, list[str]]:
    """What comes of work that cannot be seeded, and the generators that it draws from.

    It gets a second chance: it may draw only as it loads a model, or another thread may have drawn.
    """
    for _ in range(2):
        watch = DrawWatch(reachable)
        try:
            result = work()
        finally:
            drawn = watch.end()
        if not ((is_first and reachable.look_again()) or drawn):
            break
    return result, drawn


def seed_globals(words: Keys) -> None:
    """Takes three words."""
    seeder(global_generators())(words.tolist())


@contextmanager
def globals_kept() -> Iterator[None]:
    """Puts the global generators back as they were."""
    with GLOBALS_LOCK:
        watch = DrawWatch(Reachable({}), None)
        try:
            yield
        finally:
            watch.end()
