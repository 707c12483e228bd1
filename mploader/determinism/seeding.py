"""The random streams that belong to an element's key."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from mploader.determinism import hashing
from mploader.determinism.hashing import Keys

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


def seed_words(entropy: int, keys: Keys, count: int) -> Keys:
    """So many words for each key."""
    words: Keys = hashing.digest(hashing.digest(entropy, keys)[:, None], np.arange(count))
    return words


def generators(entropy: int, keys: Keys) -> Iterator[np.random.Generator]:
    bits: Any = np.random.PCG64
    return map(np.random.Generator, map(bits, map(_ReadySeed, seed_words(entropy, keys, 4))))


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
