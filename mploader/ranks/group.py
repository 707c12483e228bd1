"""Finding out which rank this process is, and how it can reach the others."""

import os
import sys
import threading
from typing import Any, Protocol

from mploader import arguments


class Channel(Protocol):
    """A connection between all ranks, apart from those that their training uses."""

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, once all have given theirs. Raises if one has gone."""


class Group(Protocol):
    """The ranks of one job, in the framework that started them."""

    rank: int
    size: int

    def gather(self, text: str) -> list[str]:
        """A collective call, for the training thread."""

    def connect(self, name: str, cancelled: threading.Event) -> Channel:
        """All ranks call it with `name`. If it waits for them, it raises once any is `cancelled`."""


class _NotGiven(int):
    """Tells a default from the same number given on purpose."""


NOT_GIVEN = _NotGiven(1)


def lone_rank_warning() -> str | None:
    if (group := find_group(True)) is None or group.size == 1:
        return None
    return (
        f"this Loader was not told its rank, so each of the job's {group.size} processes gets the same "
        "data. Pass distributed=True, or use mploader.hf.prepare. If that is meant, pass world_size=1."
    )


def resolve(rank: int, world_size: int, distributed: Any) -> tuple[int, int, Group | None]:
    group = None
    if distributed:
        if (rank, world_size) != (0, 1):
            raise ValueError("pass either distributed=True, or rank and world_size")
        group = find_group(distributed)
        rank, world_size = _from_environment() if group is None else (group.rank, group.size)
    world_size = int(arguments.integer("world_size", world_size, least=1))
    return arguments.integer("rank", rank, least=0, most=world_size - 1), world_size, group


def find_group(given: Any) -> Group | None:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        from mploader.torch.group import TorchGroup

        return TorchGroup(given)
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        from mploader.jax.group import JaxGroup

        return JaxGroup()
    return None


def _from_environment() -> tuple[int, int]:
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        raise ValueError(
            "distributed=True found no rank: initialize torch.distributed or jax.distributed "
            "first, or set RANK and WORLD_SIZE to numbers"
        ) from None
