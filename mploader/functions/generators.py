"""One interface to the random generators of Python, NumPy and torch: watch, seed, put back."""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

GLOBALS = ("random", "numpy.random", "torch")
"""The names of the generators behind the libraries' module-level functions."""


class Generator(Protocol):
    def mark(self) -> Any:
        """A value that every draw changes. It is read twice for each chunk, so it must be cheap."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...

    def seed(self, word: int) -> None: ...


def _body(value: Any, kind: type) -> Callable[[], bytes]:
    """Reads the C fields of an object, which hold its generator's state.

    That takes under a microsecond, where the libraries' own calls take 15 to 60.
    """
    header = object.__basicsize__
    return partial(ctypes.string_at, id(value) + header, kind.__basicsize__ - header)


class _Python:
    def __init__(self, value: random.Random) -> None:
        self._value, self._twister = value, _body(value, random.Random.__mro__[1])
        self.state, self.restore, self.seed = value.getstate, value.setstate, value.seed

    def mark(self) -> Any:
        return self._twister(), getattr(self._value, "gauss_next", None)


class _Bits:
    """What a `numpy.random.Generator` draws from."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.mark = _body(value, type(value))

    def state(self) -> Any:
        return self._value.state

    def restore(self, state: Any) -> None:
        self._value.state = state

    def seed(self, word: int) -> None:
        self._value.state = type(self._value)(word).state


class _Legacy:
    """A `numpy.random.RandomState`, which keeps a spare normal draw beside its bit generator."""

    def __init__(self, value: Any) -> None:
        self._value, self._spare_draw = value, _body(value, np.random.RandomState)
        self.state, self.restore = partial(value.get_state, legacy=False), value.set_state

    def mark(self) -> Any:
        bits = self._value._bit_generator  # `set_bit_generator` may replace it at any time.
        return self._spare_draw(), _body(bits, type(bits))()

    def seed(self, word: int) -> None:
        kind = type(self._value._bit_generator)
        if kind is np.random.MT19937:
            self._value.seed(np.array([word], np.uint64).view(np.uint32))
        else:
            self.restore(np.random.RandomState(kind(word)).get_state(legacy=False))


class _Torch:
    def __init__(self, value: Any) -> None:
        self.state, self.restore, self.seed = value.get_state, value.set_state, value.manual_seed

    def mark(self) -> Any:
        return self.state().numpy().tobytes()


class Kept:
    """A generator, with the last state that was read from it, since reading one is slow."""

    def __init__(self, generator: Any) -> None:
        self.generator: Generator = generator
        self._last: tuple[Any, Any] = None, None

    def snapshot(self) -> tuple[Any, Any]:
        """Its mark and its state."""
        mark, last = self.generator.mark(), self._last
        if mark != last[0]:
            last = self._last = mark, self.generator.state()
        return last


def generator_types() -> tuple[type, ...]:
    kinds = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)
    torch_generator = getattr(sys.modules.get("torch"), "Generator", None)
    return kinds if torch_generator is None else (*kinds, torch_generator)


def kept(value: Any) -> Kept:
    """For an instance of one of the `generator_types`."""
    if isinstance(value, random.Random):
        return Kept(_Python(value))
    if isinstance(value, np.random.RandomState):
        return Kept(_Legacy(value))
    if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
        return Kept(_Bits(getattr(value, "bit_generator", value)))
    return Kept(_Torch(value))


def global_generator(name: str) -> Any:
    """The object behind a library's module-level random functions."""
    if name == "torch":
        import torch

        return torch.default_generator
    module: Any = random if name == "random" else np.random
    return module.random.__self__


def reduce_global_generator(value: Any) -> Any:
    """Pickles a global generator as the other process's own, and not as a copy.

    `from random import choice` binds one.
    """
    for name in ("random", "numpy", "torch"):
        if type(value).__module__.partition(".")[0] == name and value is global_generator(name):
            return global_generator, (name,)
    return NotImplemented


_globals = {name: kept(global_generator(name)) for name in GLOBALS[:2]}


def global_generators() -> dict[str, Kept]:
    """By name. Torch's is among them once something else has imported torch."""
    if "torch" not in _globals and hasattr(sys.modules.get("torch"), "default_generator"):
        _globals["torch"] = kept(global_generator("torch"))
    return _globals


def torch_has_drawn() -> bool:
    """Since it was imported or last seeded."""
    torch = sys.modules["torch"]
    untouched = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(untouched.get_state(), torch.get_rng_state())
