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
    """Runs a dataset on worker processes, and gives its elements to your training loop.

    Each loop over a loader is one epoch. The elements and their order depend only on the dataset,
    the seed and the epoch, and not on the number of workers. `len(loader)` is the number of this
    rank's elements in an epoch, where that is known.

    The workers start with the first epoch, and last until `close`, which a `with` block calls for
    you.

    Args:
        dataset: The `Dataset` to run.
        workers: The number of worker processes, up to 1,024. 0 runs everything in this process, and
            "auto" adjusts the number to what your loop consumes. None reads the variable
            `MPLOADER_WORKERS`, and means "auto" if that is not set.
        seed: The seed of all shuffles and other random ops. Use the same one on every rank.
        memory: How much memory the elements that are read ahead may take, as a number of bytes or
            as text such as "2GiB". None means 1 GiB or 128 MiB a worker, whichever is more, and at
            most a quarter of the machine's memory.
        timeout: The seconds that one element may take in a worker. An element that takes longer is
            tried once more, and then raises `WorkerTimeout`. None means no limit.
        worker_init: A function that each new worker calls with its index, before any other work.
        start_method: With "forkserver", workers start from a clean process that never runs your
            script, and get the pipeline by pickling. "fork" copies this process instead, for a
            pipeline that cannot be pickled.
        output: The kind of arrays to give: "numpy", "torch" or "jax".
        device: Where to put torch or JAX output: a device such as "cuda", or a JAX sharding.
        rank: This process's rank, from 0, if you pass `world_size`. Rank `r` gets the elements `r`,
            `r + world_size` and so on, of the order that all ranks share.
        world_size: The number of ranks that divide the dataset between them. Inside a distributed
            job, you must pass either this or `distributed`. 1 gives this process the whole dataset.
        distributed: True reads the rank and the world size from torch.distributed, JAX, or the
            launcher's variables. Pass a torch process group to use the ranks of that group.
        remainder: What to do at the end of an epoch, if fewer elements are left than there are
            ranks. "drop" leaves them out, so all ranks take the same number of steps. "keep" gives
            every element, so ranks may differ in their number of steps. "pad" gives every element
            and equal steps, by repeating elements; see `padding`. None drops them if the order is
            new in each epoch and at least one step is left, and otherwise raises an error that asks
            you to choose.
        backend: "local", or "ray" for workers anywhere in a Ray cluster.
        name: A label for this loader in `mploader top`.
        cache_dir: A folder in which to keep copies of remote files, and indexes of records, for all
            ranks and jobs on the machine. None reads `MPLOADER_CACHE_DIR`, and means no cache if
            that is not set.
        cache_size: The most that this cache may hold, as a number of bytes or as text. None reads
            `MPLOADER_CACHE_SIZE`, and means half of the free space if that is not set.
        retries: How many times in a row a failed request for a remote file is repeated. The default
            is 8.
        on_change: What to do with a state that cannot be resumed exactly, because a function or an
            op after the sources has changed. "refuse" raises `CheckpointError`. With "continue",
            each source goes on after the last record that it had read. Records that were waiting in
            buffers are then lost, and a warning says how many.

    Examples:
        >>> batches = Dataset.range(6).map(lambda x: x * x).batch(3)
        >>> with Loader(batches, workers=2) as loader:
        ...     for batch in loader:
        ...         print(batch)
        [0 1 4]
        [ 9 16 25]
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
        """Passes over this rank's next elements, such as the batches that caused a loss spike.

        It moves the open iterator, or else the next one, and stops at the end of that epoch. In a
        job, call it with the same number on all ranks. After an error or Ctrl-C, the loader is
        where it was before.

        For an indexed dataset, nothing has to run. A stream is read up to the new position, without
        its final maps where that is quicker, and a long skip shows its progress on stderr.

        Args:
            steps: How many elements to pass over.

        Examples:
            >>> loader = Loader(Dataset.range(10).batch(2), workers=0)
            >>> loader.skip(3)
            >>> print(*loader)
            [6 7] [8 9]
        """
        self._session.skip(arguments.integer("steps", steps, least=0))

    def trace(self, steps: int = 1) -> list[list[Origin]]:
        """Tells which source records this rank's next elements are made of.

        It starts at the position that `state_dict` would save, and stops at the end of that epoch.
        The loader does not move. Any of your functions that it needs run in this process.

        Args:
            steps: How many elements to trace.

        Returns:
            A list of `Origin` for each element.

        Examples:
            >>> letters = Dataset.from_source(["a", "b", "c"], name="letters")
            >>> loader = Loader(letters.batch(2), workers=0)
            >>> loader.skip(1)
            >>> loader.trace()
            [[Origin(source='letters', file=None, record=2, value='c')]]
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
        """The number of the epoch that the next loop over the loader runs, from 0.

        Assigning to it is the same as calling `set_epoch`.

        Examples:
            >>> loader = Loader(Dataset.range(3), workers=0)
            >>> print(*loader)
            0 1 2
            >>> loader.epoch
            1
        """
        return self._session.epochs.next[0]

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next loop runs, and with it the order of any shuffle.

        A loader counts epochs by itself, so this call is optional. After `load_state_dict`, setting
        the state's own epoch keeps the state's position, so a loop that calls this before every
        epoch still resumes exactly.

        Args:
            epoch: The number of the epoch, from 0.

        Examples:
            >>> loader = Loader(Dataset.range(100).shuffle(), workers=0)
            >>> first = list(loader)
            >>> loader.set_epoch(0)
            >>> list(loader) == first
            True
        """
        self._session.set_epoch(arguments.integer("epoch", epoch, least=0))

    @property
    def padding(self) -> bool:
        """Whether the latest element is a repeat that `remainder="pad"` has added.

        Leave such a step out of your metrics.

        Examples:
            >>> loader = Loader(Dataset.range(3), workers=0, rank=1, world_size=2, remainder="pad")
            >>> [(int(x), loader.padding) for x in loader]
            [(1, False), (1, True)]
        """
        return self._session.epochs.is_filler

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """Returns the position after the last element that you took, to save in a checkpoint.

        The state is a dict of plain JSON data, and holds no elements. Without `lanes`, any one
        rank's state resumes the whole job. With `lanes`, a rank's state covers only its own lanes:
        use `gather`, `merge_states` or `torch.distributed.checkpoint` to get them all.

        Args:
            gather: Whether to collect the lanes of all ranks, so that each gets the whole state.
                All ranks must then make this call at the same step.

        Examples:
            >>> import json
            >>> loader = Loader(Dataset.range(5), workers=0)
            >>> print(next(iter(loader)))
            0
            >>> with open("state.json", "w") as file:
            ...     json.dump(loader.state_dict(), file)
        """
        state = self._session.state_at(Moment.NOW)
        return self._session.pipeline.gathered(state) if gather else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop over the loader continue from a saved position.

        The loader needs the same pipeline and seed as the one that saved the state. Its number of
        workers and ranks may differ. An iterator that was made before this call raises an error
        from then on.

        Args:
            state: What `state_dict` or `merge_states` returned.

        Raises:
            CheckpointError: If the state is damaged, or belongs to another pipeline or other data.
                A changed function may show only once you iterate.

        Examples:
            >>> loader = Loader(Dataset.range(5), workers=0)
            >>> print(next(iter(loader)))
            0
            >>> resumed = Loader(Dataset.range(5), workers=0)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> print(*resumed)
            1 2 3 4
        """
        self._session.load_state(state)

    @property
    def workers(self) -> int:
        """The number of workers, including any that are still to start.

        Examples:
            >>> Loader(Dataset.range(3), workers=4).workers
            4
        """
        return self._session.engine.size.workers

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers. Reading it starts them, and waits until they all run.

        Examples:
            >>> with Loader(Dataset.range(3), workers=1) as loader:
            ...     len(loader.worker_pids)
            1
        """
        return self._session.engine.start_workers()

    def resize(self, workers: int | str) -> None:
        """Changes the number of workers, even during an epoch. The elements stay the same.

        Args:
            workers: The new number, or "auto".

        Examples:
            >>> loader = Loader(Dataset.range(3), workers=4)
            >>> loader.resize(2)
            >>> loader.workers
            2
        """
        self._session.engine.resize(parse_workers(workers, "workers"))

    def stats(self) -> Stats:
        """Returns the loader's statistics so far: rates, waits, and the time of each op and worker.

        Print the result to see tables, or call its `to_dict()` to log the figures. Each count has
        a unit beside it, since one op's elements may be samples and the next one's batches.

        Examples:
            >>> loader = Loader(Dataset.range(6).batch(2), workers=0)
            >>> batches = list(loader)
            >>> figures = loader.stats().to_dict()
            >>> figures["elements"], figures["unit"]
            (3, 'batch')
        """
        return take_stats(self._session.engine)

    def share(self, name: str) -> None:
        """Serves the next epoch to other processes, which read it with `mploader.connect(name)`.

        It returns at once, and serves in the background until the loader is closed or the program
        ends. Each element goes to exactly one consumer. Only processes of the same user on this
        machine can connect.

        Args:
            name: The name that consumers connect to. It must not be in use.

        Examples:
            >>> import mploader
            >>> with Loader(Dataset.range(3), workers=0) as loader:
            ...     loader.share("numbers")
            ...     print(*mploader.connect("numbers"))
            0 1 2
        """
        self._session.serve(name)

    def close(self) -> None:
        """Ends the workers. Elements that you have already taken stay valid.

        Examples:
            >>> loader = Loader(Dataset.range(4).batch(2), workers=0)
            >>> batch = next(iter(loader))
            >>> loader.close()
            >>> print(batch)
            [0 1]
        """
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
