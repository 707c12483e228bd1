"""The drop-in's `trace`: what its sampler will draw next, found without moving the sampler."""

import copy
from typing import Any

import torch

from mploader.data.elements.copying import own
from mploader.errors import Error
from mploader.graph.lineage import Origin
from mploader.torch.generators import Generators, samplers
from mploader.torch.progress import Progress
from mploader.torch.sampling import Sampling


def sampling_from(loader: Any, state: dict[str, Any], count: int) -> Sampling:
    """That of a copy of the loader which has resumed from `state`, and drawn for `count` batches."""
    other = _with_own_samplers(loader)
    generators = Generators(other)
    kept = generators.read()
    try:
        progress = Progress.starting(other, generators, state)
        sampling = progress.sampling
        while not sampling.has_drawn(count):
            sampling.pull()
        return sampling
    finally:
        generators.write(kept)


def _with_own_samplers(loader: Any) -> Any:
    """Many samplers count their epochs, or keep their place, in themselves."""
    copies: dict[int, Any] = {id(loader.dataset): loader.dataset}
    for holder in [loader, *samplers(loader)]:
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            copies[id(generator)] = torch.Generator(generator.device)
            copies[id(generator)].set_state(generator.get_state())
    other, names = copy.copy(loader), ("sampler", "batch_sampler", "generator")
    try:
        vars(other).update(copy.deepcopy({name: getattr(loader, name) for name in names}, copies))
    except TypeError as error:
        raise Error(
            f"trace must run a copy of the sampler, so as not to move it, and cannot make one: {error}. "
            "Make the sampler's iterator inside its __iter__, and do not keep it in the sampler"
        ) from error
    return other


def uncollated(samples: Any) -> Any:
    """Stands in for `collate_fn`."""
    return own(samples)


def origins_of(loader: Any, draw: Any, samples: Any) -> list[Origin]:
    """Those of one batch."""
    if loader.batch_sampler is None:
        draw, samples = [draw], [samples]
    keys = [key.item() if getattr(key, "ndim", None) == 0 else key for key in draw]
    if not (isinstance(samples, list | tuple) and len(samples) == len(keys)):
        # `__getitems__` has made a batch, which only it can take apart.
        samples = [None] * len(keys)
    source = type(loader.dataset).__name__
    return [Origin(source, None, key, sample) for key, sample in zip(keys, samples, strict=True)]
