"""The random generators that a sampler may draw from, saved as JSON data."""

import base64
import random
from typing import Any

import numpy as np
import torch

States = dict[str, Any]


def samplers(loader: Any) -> list[Any]:
    """The loader's samplers, and those that they wrap."""
    found = [loader.sampler, loader.batch_sampler]
    for sampler in found:
        inner = [getattr(sampler, name, None) for name in ("sampler", "batch_sampler")]
        found += [each for each in inner if each is not None and not any(each is s for s in found)]
    return [sampler for sampler in found if sampler is not None]


class Generators:
    def __init__(self, loader: Any) -> None:
        own = [getattr(holder, "generator", None) for holder in [loader, *samplers(loader)]]
        self._torch = {"torch": torch.default_generator}
        for generator in own:
            if isinstance(generator, torch.Generator) and not any(
                generator is g for g in self._torch.values()
            ):
                self._torch[f"generator {len(self._torch)}"] = generator

    def read(self) -> States:
        states: States = {name: _text(g.get_state().numpy()) for name, g in self._torch.items()}
        version, words, gauss = random.getstate()
        states["random"] = [version, _text(np.array(words, np.uint32)), gauss]
        numpy_state: Any = np.random.get_state()
        states["numpy"] = [numpy_state[0], _text(numpy_state[1]), *numpy_state[2:]]
        return states

    def can_write(self, states: Any) -> bool:
        current = self.read()
        try:
            self.write(states)
        except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError):
            return False
        finally:
            self.write(current)
        return True

    def write(self, states: States) -> None:
        for name, state in states.items():
            if name == "random":
                random.setstate((state[0], tuple(_array(state[1], np.uint32).tolist()), state[2]))
            elif name == "numpy":
                np.random.set_state((state[0], _array(state[1], np.uint32), *state[2:]))
            elif name in self._torch:
                self._torch[name].set_state(torch.from_numpy(_array(state, np.uint8)))


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: type) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).copy()
