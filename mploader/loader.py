"""`Loader`. It checks its arguments, and leaves the work to a `Session`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mploader import arguments
from mploader.dataset.dataset import ON_CHANGE, Dataset
from mploader.distributed.group import NOT_GIVEN, away_from_job, resolve
from mploader.distributed.rank_pipeline import RankPipeline
from mploader.graph.lineage import Origin
from mploader.io.remote.access import DEFAULT_RETRIES, Access
from mploader.plan.rank_sharding import Share
from mploader.plan.record_indexing import known_length
from mploader.plan.repeated_work import repeated_work
from mploader.runtime.delivery.epochs import Moment
from mploader.runtime.delivery.output import Output
from mploader.runtime.pool.autoscaler import chosen_workers, parse_workers
from mploader.runtime.pool.starting import Settings
from mploader.runtime.session import Session
from mploader.tools.profiling.stats import Stats, take_stats


class Loader:
    """Runs a dataset on worker processes.

    The output depends on the dataset, the seed and the epoch, and on nothing else.

    >>> with Loader(Dataset.range(6).map(lambda x: x * x).batch(3), workers=2) as loader:
    ...     print(*loader)
    [0 1 4] [ 9 16 25]

    Args:
        workers: A count, 0 to run in this process, or "auto" to follow demand. None reads
            `MPLOADER_WORKERS`, and means "auto" if that is not set.
        seed: Mixed into every random op.
        memory: The budget for data in flight, in bytes or as text such as "2GiB".
        timeout: The seconds that one element may take in a worker.
        worker_init: Called with the worker's index in each new worker.
        start_method: "forkserver" for clean workers that never run the main script, or "fork" for
            pipelines that cannot be pickled.
        output: "numpy", "torch" or "jax".
        device: Where torch or JAX output goes: a device, or a JAX sharding.
        rank, world_size: Rank r gets elements r, r + world_size, ... of the one global stream.
        distributed: True reads those two from torch.distributed, JAX, or the launcher's variables.
            A torch process group gives those of the group. Inside a distributed job, a loader needs
            this or `world_size`.
        remainder: For a last round with fewer elements than ranks. "drop" gives all ranks the same
            number of steps; "keep" gives every element; "pad" gives both, by repeating elements.
            None drops it if the order is new in each epoch and a step is left, and else raises.
        backend: "local", or "ray" for workers anywhere in a Ray cluster.
        name: Shown by `mploader top`.
        cache_dir: A folder in which remote files and record indexes are kept, for all ranks and
            jobs of the machine. None reads `MPLOADER_CACHE_DIR`.
        cache_size: Its limit. None reads `MPLOADER_CACHE_SIZE`, and else means half of the free space.
        retries: How often in a row a request for a remote file is made again.
        on_change: For a state that cannot be resumed exactly, since a function or an op after the
            sources has changed. "refuse" raises `CheckpointError`. With "continue", each source goes
            on after the last record that it had read, and a warning counts those that were waiting
            in buffers and are passed over.
    """

    def __init__(
        self,
        dataset: Dataset,
        workers: int | str | None = None,
        *,
        seed: int = 0,
        memory: int | str | None = None,
        timeout: float | None = None,
        worker_init: Callable[[int], object] | None = None,
        start_method: str = "forkserver",
        output: str = "numpy",
        device: Any = None,
        rank: int = 0,
        world_size: int = NOT_GIVEN,
        distributed: Any = False,
        remainder: str | None = None,
        backend: str = "local",
        name: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        retries: int = DEFAULT_RETRIES,
        on_change: str = "refuse",
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Loader needs a Dataset, not {type(dataset).__name__}; "
                "wrap it with Dataset.from_source or Dataset.from_generator"
            )
        if timeout is not None and not arguments.amount("timeout", timeout):
            raise ValueError("timeout must be more than 0, or None for no limit")
        if away_from_job.get():
            output, device, backend = "numpy", None, "local"
        settings = Settings(
            seed=arguments.seed(seed) or 0,
            memory=None if memory is None else arguments.byte_count("memory", memory),
            timeout=timeout,
            worker_init=worker_init and arguments.function("worker_init", worker_init),
            start_method=arguments.one_of("start_method", start_method, ["forkserver", "fork"]),
            backend=arguments.one_of("backend", backend, ["local", "ray"]),
            output=_output(output, device),
            name=None if name is None else str(name),
            on_change=arguments.one_of("on_change", on_change, ON_CHANGE),
            access=Access.of(retries, cache_dir, cache_size),
        )
        count = chosen_workers(workers)
        if remainder is not None:
            arguments.one_of("remainder", remainder, ["drop", "keep", "pad"])
        knows_rank = world_size is not NOT_GIVEN or bool(distributed)
        rank, world_size, group = resolve(rank, world_size, distributed)
        with settings.access.in_use():
            settings.access.cache  # noqa: B018  # Raises if the folder cannot be used.
            share = Share(rank, world_size, remainder)
            own = RankPipeline(dataset._node, settings.seed, share, group)
        for text in repeated_work(own.root):
            warnings.warn(text, stacklevel=2)
        self._session = Session(own, count, settings)
        self._session.knows_rank = knows_rank

    def __iter__(self) -> Iterator[Any]:
        """Starts the next epoch, and ends any earlier iterator. Threads may share the result."""
        return iter(self._session)

    def skip(self, steps: int) -> None:
        """Moves on by so many of this rank's elements, in the open iterator or else the next.

        It stops at the end of that epoch. An indexed pipeline runs nothing for it. A stream runs
        on the workers, without the maps after its last op that has state, and shows progress on
        stderr if that takes long. After an error or Ctrl-C, the loader is where it was before.

        >>> loader = Loader(Dataset.range(10).batch(2), workers=0)
        >>> loader.skip(3)
        >>> print(*loader)
        [6 7] [8 9]
        """
        self._session.skip(arguments.integer("steps", steps, least=0))

    def trace(self, steps: int = 1) -> list[list[Origin]]:
        """For each of this rank's next elements, the source records that it is made of.

        It starts where `state_dict` stands, stops at the end of that epoch, and moves nothing. The
        functions that it needs run in this process.

        >>> loader = Loader(Dataset.from_source(["a", "b", "c"], name="letters").batch(2), workers=0)
        >>> loader.skip(1)
        >>> loader.trace()
        [[Origin(source='letters', file=None, record=2, value='c')]]

        Args:
            steps: How many elements to trace.
        """
        return self._session.trace(arguments.integer("steps", steps, least=0))

    def __len__(self) -> int:
        self._session.follow_resumed_splits()
        with self._session.settings.access.in_use():
            return known_length(self._session.pipeline.root)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next `iter` runs."""
        return self._session.epochs.next[0]

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next epoch. Naming that of a state just loaded keeps its position."""
        self._session.set_epoch(arguments.integer("epoch", epoch, least=0))

    @property
    def padding(self) -> bool:
        """Whether the latest element is one that `remainder="pad"` has repeated."""
        return self._session.epochs.is_filler

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """The position after the last element delivered, as plain JSON data.

        With lanes it covers this rank's own. If all ranks pass `gather=True`, each gets the whole.
        """
        state = self._session.state_at(Moment.NOW)
        return self._session.pipeline.gathered(state) if gather else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next `iter` continue from `state`. An iterator made earlier then raises."""
        self._session.load_state(state)

    @property
    def workers(self) -> int:
        """The number of workers that the pool has, or is heading for."""
        return self._session.engine.size.workers

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids. This waits until they have all started."""
        return self._session.engine.start_workers()

    def resize(self, workers: int | str) -> None:
        """Changes the pool, to a count or to "auto", even in the middle of an epoch."""
        self._session.engine.resize(parse_workers(workers, "workers"))

    def stats(self) -> Stats:
        """Figures per worker and per op. The result prints as a table, and has `to_dict()`."""
        return take_stats(self._session.engine)

    def share(self, name: str) -> None:
        """Serves the next epoch, in the background, to the processes that `mploader.connect(name)`.

        Each element goes to one of them. It lasts until the loader is closed or the program ends.
        """
        self._session.serve(name)

    def close(self) -> None:
        """Ends the workers. Elements that were delivered stay valid."""
        self._session.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def loader_of(session: Session) -> Loader:
    """The inverse of `Session.of`, for a session that is to be handed to the user."""
    loader = Loader.__new__(Loader)
    loader._session = session
    return loader


def _output(kind: str, device: Any) -> Output | None:
    if arguments.one_of("output", kind, ["numpy", "torch", "jax"]) == "torch":
        from mploader.torch.output import torch_output

        return torch_output(device)
    if kind == "jax":
        from mploader.jax.output import JaxOutput

        return JaxOutput(device)
    if device is not None:
        raise ValueError('device needs output="torch" or output="jax"')
    return None
