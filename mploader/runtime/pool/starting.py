"""Making the pool that a loader's settings ask for."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field

from mploader.errors import Error, PicklingError
from mploader.graph.node import Node, walk
from mploader.io.remote.access import Access
from mploader.runtime.delivery.output import Output
from mploader.runtime.worker_program import Program
from mploader_workers.pools.local import LocalPool
from mploader_workers.processes.launch import CleanLauncher, ForkLauncher
from mploader_workers.protocol import ClusterGone, Pool
from mploader_workers.serialization.job import pickle_job


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    memory: int | None = None
    timeout: float | None = None
    worker_init: Callable[[int], object] | None = None
    start_method: str = "forkserver"
    backend: str = "local"
    output: Output | None = None
    name: str | None = None
    torch_like_inline: bool = False
    """Whether, with no workers, an element is made only when it is asked for, and is not copied."""
    resizable: bool = True
    follows_changes: bool = True
    """Whether a value that the program changes between epochs is sent to the workers anew."""
    access: Access = field(default_factory=Access.of)


def cluster_cores(settings: Settings) -> float | None:
    """Connects to the cluster, if workers are to run in one, and counts its CPUs."""
    if settings.backend == "local":
        return None
    if settings.start_method == "fork":
        raise ValueError('start_method="fork" cannot reach a Ray cluster')
    if importlib.util.find_spec("ray") is None:
        raise Error('backend="ray" needs Ray; run `pip install ray`')
    from mploader_workers.pools import ray_actors

    try:
        return max(1.0, ray_actors.connect())
    except ConnectionError:
        raise Error("found no Ray cluster; call ray.init() first, or set RAY_ADDRESS") from None


def open_pool(program: Program, settings: Settings) -> Pool:
    try:
        if settings.backend == "ray":
            from mploader_workers.pools.ray_actors import RayPool

            return RayPool(program)
        launcher = ForkLauncher if settings.start_method == "fork" else CleanLauncher
        return LocalPool(launcher(program), program.reduce)
    except ClusterGone as error:
        raise Error(str(error)) from None
    except OSError:
        raise
    except Exception as error:
        culprit = _unpicklable_part(program.nodes[-1], settings)
        if culprit is None:
            raise
        raise PicklingError(
            f"{culprit} cannot be sent to workers: {error}. Open files, locks and connections "
            'inside the function or in worker_init, or pass start_method="fork".'
        ) from error


def _unpicklable_part(root: Node, settings: Settings) -> str | None:
    # Inputs come first in the walk, so the first node that fails is the one to blame.
    parts = [(f"the op {node.label}", node) for node in walk(root)]
    for name, part in [*parts, ("worker_init", settings.worker_init)]:
        try:
            pickle_job(part, Program.reduce)
        except Exception:
            return name
    return None
