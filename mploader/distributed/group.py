"""Finding out which rank this process is, and how it can reach the others."""

import os
import sys
from contextvars import ContextVar
from typing import Any, Protocol

from mploader import arguments, versions
from mploader.distributed.waits import OnWait
from mploader.errors import Error
from mploader.graph.node import Node, walk
from mploader.io.remote.access import is_working_for_a_loader
from mploader.ops.slice import Shard

# Slurm's SLURM_NTASKS will not do: a batch script has it too, and is one process.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
"""The variables that hold the rank and the world size under torchrun, Open MPI, MPICH and srun."""


class Channel(Protocol):
    """A connection between all ranks, apart from those that their training uses."""

    timeout: float
    """For how many seconds the job waits for a rank."""

    def connect(self, on_wait: OnWait) -> None:
        """Waits for all ranks to call this. Raises if one has left."""

    def exchange(self, numbers: list[int], on_wait: OnWait, /) -> list[list[int]]:
        """Every rank's numbers, once all have given theirs. Raises if one has gone."""

    def leave(self) -> None:
        """Has the others raise rather than wait for this rank, whether or not it has connected."""


class Group(Protocol):
    """The ranks of one job, or some of them, in the framework that started them."""

    framework: str
    rank: int
    size: int
    members: tuple[int, ...]
    """Each rank's number in the whole job."""

    def gather(self, own: Any, purpose: str) -> list[Any]:
        """Every rank's JSON data. A collective call, for the training thread; `purpose` is a `Wait`'s."""

    def first_said(self, name: str, text: str) -> str:
        """The text of the first rank to call this with `name`. It waits for none."""

    def channel(self, name: str) -> Channel:
        """For the training thread to make, and another to use. It waits for none."""


class _NotGiven(int):
    """Tells a default from the same number given on purpose."""


NOT_GIVEN = _NotGiven(1)
UNKNOWN_SIZE = _NotGiven(1)
"""The world size under `distributed=`, for a loader that is made away from its job."""

away_from_job = ContextVar("mploader away from its job", default=False)
"""Set while a command runs a job's code only to find its pipeline, with no ranks, device or cluster."""


def check_not_in_a_job(root: Node) -> None:
    """For a loader that was told no rank, and so would give every rank of a job the same data."""
    if is_in_a_worker():
        return
    group = find_group(True)
    rank, size = (_from_environment() or (0, 1)) if group is None else (group.rank, group.size)
    if size > 1 and not any(_divides_the_job(node, rank, size) for node in walk(root)):
        raise Error(
            f"this Loader was not told its rank, so each of the job's {size} processes would get the "
            "same data. Pass distributed=True to give each its share, or under Accelerate call "
            "mploader.hf.prepare. If this process is to read the whole dataset, pass world_size=1."
        )


def is_in_a_worker() -> bool:
    """A worker inherits its job's variables, but sharing the data out is up to its own loader."""
    data = sys.modules.get("torch.utils.data")
    return is_working_for_a_loader() or (data is not None and data.get_worker_info() is not None)


def _divides_the_job(node: Node, rank: int, size: int) -> bool:
    """There may be fewer shards than ranks, since ranks that split one model get the same data."""
    if not isinstance(node, Shard) or node.step == 1:
        return False
    return node.start == rank if node.step == size else size % node.step == 0


def resolve(rank: int, world_size: int, distributed: Any) -> tuple[int, int, Group | None]:
    group = None
    if distributed:
        if (rank, world_size) != (0, 1):
            raise ValueError("pass either distributed=True, or rank and world_size")
        if away_from_job.get():
            return 0, UNKNOWN_SIZE, None
        if (group := find_group(distributed)) is not None:
            versions.require(group.framework, "Loader(distributed=...)")
        found = _from_environment() if group is None else (group.rank, group.size)
        if found is None:
            raise ValueError(
                "distributed=True found no rank: initialize torch.distributed or jax.distributed "
                "first, or set RANK and WORLD_SIZE to numbers"
            )
        rank, world_size = found
    world_size = int(arguments.integer("world_size", world_size, least=1))
    return arguments.integer("rank", rank, least=0, most=world_size - 1), world_size, group


def find_group(given: Any) -> Group | None:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        from mploader.torch.group import TorchGroup

        return TorchGroup(given)
    jax: Any = sys.modules.get("jax")
    if jax is not None and _has_joined_a_job(jax):
        from mploader.jax.group import JaxGroup

        return JaxGroup()
    return None


def _has_joined_a_job(jax: Any) -> bool:
    if hasattr(getattr(jax, "distributed", None), "is_initialized"):
        return bool(jax.distributed.is_initialized())
    # Before JAX 0.5.1, only a private name tells.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "client", None) is not None


def _from_environment() -> tuple[int, int] | None:
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None
