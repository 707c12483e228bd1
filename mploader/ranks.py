"""Finding out which rank this process is."""

import os
import sys

from mploader import arguments


def resolve(rank: int, world_size: int, distributed: bool) -> tuple[int, int]:
    if distributed:
        if (rank, world_size) != (0, 1):
            raise ValueError("pass either distributed=True, or rank and world_size")
        rank, world_size = _discover()
    world_size = arguments.integer("world_size", world_size, least=1)
    return arguments.integer("rank", rank, least=0, most=world_size - 1), world_size


def _discover() -> tuple[int, int]:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        raise ValueError(
            "distributed=True found no rank: initialize torch.distributed or jax.distributed "
            "first, or set RANK and WORLD_SIZE to numbers"
        ) from None
