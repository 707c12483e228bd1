"""The random streams that belong to an element's key."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from mploader.order import hashing
from mploader.order.hashing import Keys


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


def seed_words(entropy: int, keys: Keys, count: int) -> Keys:
    """So many words for each key."""
    words: Keys = hashing.digest(hashing.digest(entropy, keys)[:, None], np.arange(count))
    return words


def generators(entropy: int, keys: Keys) -> Iterator[np.random.Generator]:
    bits: Any = np.random.PCG64
    return map(np.random.Generator, map(bits, map(_ReadySeed, seed_words(entropy, keys, 4))))
