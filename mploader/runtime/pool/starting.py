"""Making the pool that a loader's settings ask for, and what its workers are given."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mploader.errors import Error, PicklingError
from mploader.graph.node import Identity, Node, walk
from mploader.graph.numbering import Ops
from mploader.io.remote.access import Access
from mploader.runtime.delivery.output import Output
from mploader.runtime.module_variables import ModuleVariables
from mploader.runtime.worker_program import Program
from mploader.store.disk_cache import cache_keys
from mploader.store.keys.bounded_hash import ChangeWatch, held_by
from mploader.store.memory_cache import set_cache_keys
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
    on_change: str = "refuse"
    access: Access = field(default_factory=Access.of)


def cluster_cores(settings: Settings) -> float | None:
    """Connects to the cluster, if workers are to run in one, and counts its CPUs."""
    if settings.backend == "local":
        return None
    if settings.start_method == "fork":
        raise ValueError('start_method="fork" cannot reach a Ray cluster')
    if importlib.util.find_spec("ray") is None:
        raise Error('backend="ray" needs Ray; run `pip install ray`')
    from mploader_workers.pools import ray_connection

    try:
        return max(1.0, ray_connection.connect())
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
    # Inputs come first in the walk, so the first node that fails is the cause.
    parts = [(f"the op {node.label}", node) for node in walk(root)]
    for name, part in [*parts, ("worker_init", settings.worker_init)]:
        try:
            pickle_job(part, Program.reduce)
        except Exception:
            return name
    return None


class SentValues:
    """What the workers were given when they started, and whether the program has changed it since."""

    def __init__(self, root: Node, settings: Settings, ops: Ops) -> None:
        self._root, self._settings, self._ops = root, settings, ops
        self._watch, self._variables = ChangeWatch(), ModuleVariables()
        self._digests: list[str] = []
        self._keys: dict[Identity, str] = {}

    def _held(self) -> list[Any]:
        if not self._settings.follows_changes:
            return []
        return [*map(held_by, walk(self._root)), self._settings.worker_init]

    def program(self) -> Program:
        """For workers that start now."""
        settings, self._keys = self._settings, cache_keys(self._root, self._ops)
        set_cache_keys(self._root, self._ops, self._keys)
        held = [] if settings.start_method == "fork" else self._held()
        variables = self._variables.used_by(held, Program.reduce)
        return Program(self._root, settings.worker_init, settings.access, self._keys, variables)

    def note_sent(self) -> None:
        """After the pickling, in which an object may change itself."""
        self._digests = self._watch.digest(self._held())

    def note_no_workers(self) -> None:
        set_cache_keys(self._root, self._ops, {})

    def have_changed(self) -> bool:
        return (
            self._watch.digest(self._held()) != self._digests
            or cache_keys(self._root, self._ops) != self._keys
        )
