"""Giving a user's function the random stream of its element."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from mploader.core import keys
from mploader.core.calls import Function, call_each
from mploader.core.chunk import Chunk
from mploader.core.keys import Keys
from mploader.core.node import Node
from mploader.core.scope import Scope

# The global generators are one per process, whichever thread uses them.
_GLOBALS_LOCK = threading.RLock()


class _ReadySeed(ISpawnableSeedSequence):
    """Hands PCG64 words that are hashed already; SeedSequence would take four times as long."""

    def __init__(self, words: Keys) -> None:
        self._words = words
        self._full: np.random.SeedSequence | None = None

    def _sequence(self) -> np.random.SeedSequence:
        self._full = self._full or np.random.SeedSequence(self._words.tolist())
        return self._full

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == len(self._words) and np.dtype(dtype) == np.uint64:
            return self._words
        return self._sequence().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> list[Any]:
        return list(self._sequence().spawn(n_children))


def call_with_generator(
    node: Node, scope: Scope, chunk: Chunk, fn: Function, seed: int | None
) -> Chunk:
    """`call_each`, with the element's own generator as a last argument."""
    generator: Any = np.random.Generator
    bits: Any = np.random.PCG64

    def bind(good: Chunk) -> Function:
        seeds = _seeds(scope.entropy(node, seed), good, 4)
        return lambda *element: fn(*element, generator(bits(_ReadySeed(next(seeds)))))

    return call_each(node, scope, chunk, bind)


def call_seeded(node: Node, scope: Scope, chunk: Chunk, fn: Function) -> Chunk:
    """`call_each`, with the global generators seeded before each element."""

    def bind(good: Chunk) -> Function:
        seeds = _seeds(scope.entropy(node, None), good, 3)

        def call(*element: Any) -> Any:
            seed_globals(next(seeds))
            return fn(*element)

        return call

    with globals_kept():
        return call_each(node, scope, chunk, bind)


def _seeds(entropy: int, chunk: Chunk, words: int) -> Iterator[Keys]:
    seeds: Keys = keys.digest(keys.digest(entropy, chunk.keys)[:, None], np.arange(words))
    return iter(seeds)


def seed_globals(words: Keys) -> None:
    """Takes three words, since all three generators are Mersenne Twisters and would run in step."""
    random.seed(int(words[0]))
    np.random.seed(words[1:2].view(np.uint32))
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(int(words[2]))


@contextmanager
def globals_kept() -> Iterator[None]:
    """Puts the global generators back as they were."""
    with _GLOBALS_LOCK:
        torch = sys.modules.get("torch")
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch_state = torch.get_rng_state() if torch else None
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if torch:
                torch.set_rng_state(torch_state)
