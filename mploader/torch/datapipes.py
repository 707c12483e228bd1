"""Sharding and seeding DataPipes, as torch's loader does."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from mploader.torch.group import collective, is_distributed


@functools.lru_cache(1)
def _cpu_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")


def shared_seed(loader: Any) -> int | None:
    """Rank 0's, so that all workers of all ranks shuffle alike before each takes its share."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    if is_distributed():
        with collective("to start an epoch of a DataPipe"):
            dist.broadcast(seed, src=0, group=_cpu_group(dist.group.WORLD))
    return int(seed)


def apply_seed(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def take_share(dataset: Any, ranks: tuple[int, int], worker: int = 0, workers: int = 1) -> None:
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):
        rank, size = ranks
        graph_settings.apply_sharding(dataset, workers * size, worker * size + rank)
