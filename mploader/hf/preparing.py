"""`prepare`: dividing a loader between an accelerator's ranks."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from accelerate.utils import broadcast_object_list
from torch.utils import data

from mploader.distributed.group import find_group
from mploader.hf.batches import PipelineBatches, SampledBatches
from mploader.hf.prepared import GatherForMetrics, PreparedLoader
from mploader.hf.streams import Rounds, StreamBatches
from mploader.loader import Loader, loader_of
from mploader.plan.rank_sharding import Share
from mploader.runtime.session import Session
from mploader.torch import DataLoader
from mploader.torch.group import collective
from mploader.torch.output import torch_output

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def prepare(accelerator: Any, loader: Any) -> PreparedLoader:
    """Prepares a loader for Accelerate. Call it in place of `accelerator.prepare(loader)`.

    Accelerate's own method would build a plain torch loader, without mploader's workers and
    checkpoints. With this one, each rank gets its own batches on its device, and the accelerator's
    `save_state` and `load_state` include the loader's position.

    Args:
        accelerator: The job's `accelerate.Accelerator`.
        loader: An `mploader.Loader`, or a `DataLoader` of mploader or torch.

    Examples:
        >>> import accelerate, mploader.hf
        >>> accelerator = accelerate.Accelerator(cpu=True)
        >>> loader = mploader.hf.prepare(accelerator, Loader(Dataset.range(4).batch(2), workers=0))
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3])]
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if isinstance(loader, Loader):
        prepared = from_loader(accelerator, loader, "pad" if accelerator.even_batches else "keep")
    elif isinstance(loader, data.DataLoader):
        with collective("to call mploader.hf.prepare"):
            seed = broadcast_object_list([torch.initial_seed()])[0]
        prepared = from_accelerates_own(accelerator, accelerator.prepare_data_loader(loader), seed)
    else:
        raise TypeError(f"prepare needs a Loader or a DataLoader, not {type(loader).__name__}")
    accelerator.register_for_checkpointing(prepared)
    return prepared


def data_rank_and_size(accelerator: Any) -> tuple[int, int]:
    """Ranks that split one model between them get the same data. Accelerate knows which those are."""
    probe = data.DataLoader(range(1), batch_size=accelerator.num_processes)
    sharded = accelerator.prepare_data_loader(probe)
    if isinstance(sharded, DataLoaderDispatcher):
        return accelerator.process_index, accelerator.num_processes
    sampler = sharded.batch_sampler
    return getattr(sampler, "process_index", 0), getattr(sampler, "num_processes", 1)


def from_loader(
    accelerator: Any, loader: Loader, remainder: str, count: Callable[[int, Any], int] | None = None
) -> PreparedLoader:
    """`count` counts the batches of all ranks by some rules and commits, if the loader cannot tell."""
    session = Session.of(loader)
    share, output = session.pipeline.share, session.settings.output
    group = find_group(True)
    if share.world_size == 1:
        share = Share(*data_rank_and_size(accelerator), share.remainder or remainder)
    if share != session.pipeline.share or output is None:
        group = group if group is not None and group.size == share.world_size else None
        loader = loader_of(session.for_rank(share, group, output or torch_output(None)))
    rounding_up = 0 if share.remainder == "drop" else share.world_size - 1
    length = count and cache(lambda *state: (count(*state) + rounding_up) // share.world_size)
    Session.of(loader).knows_rank = True
    GatherForMetrics.install(accelerator)
    prepared = PreparedLoader(PipelineBatches(loader, length), accelerator)
    prepared.set_epoch(loader.epoch)
    return prepared


def from_accelerates_own(accelerator: Any, theirs: Any, seed: int) -> PreparedLoader:
    """Runs what a loader that Accelerate has prepared would run."""
    base = theirs.base_dataloader
    options = {name: getattr(base, name) for name in _WORKER_OPTIONS}
    if isinstance(base.dataset, data.IterableDataset):
        return _stream(accelerator, theirs, options, seed)
    if isinstance(theirs, DataLoaderDispatcher):
        raise ValueError("each rank reads its own batches here, so leave out dispatch_batches=True")
    options |= {name: getattr(base, name) for name in ("collate_fn", "worker_init_fn", "generator")}
    if isinstance(base.sampler, data.BatchSampler):
        options |= {"sampler": base.sampler, "batch_size": base.batch_size}
    elif base.batch_sampler is None:
        raise ValueError(
            "Accelerate cannot share out a DataLoader with batch_size=None; use a Loader"
        )
    else:
        options |= {"batch_sampler": base.batch_sampler}
    remainder = 0
    with suppress(TypeError, AttributeError):  # A batch sampler of the user's may have no one size.
        remainder = 0 if theirs._drop_last else len(base.dataset) % theirs.total_batch_size
    batches = SampledBatches(DataLoader(base.dataset, **options), theirs)
    return PreparedLoader(batches, accelerator, base.dataset, remainder)


def _stream(accelerator: Any, theirs: Any, options: dict[str, Any], seed: int) -> PreparedLoader:
    base = theirs.base_dataloader
    dataset, batch_size = base.dataset, base.batch_size
    rank, size = data_rank_and_size(accelerator)
    if isinstance(dataset, IterableDatasetShard):
        dataset = dataset.dataset
    elif not isinstance(theirs, DataLoaderDispatcher):
        rank, size = 0, 1  # Accelerate has given this rank files of its own.
    elif theirs.split_batches and batch_size:
        batch_size //= size
    rounds = Rounds(
        dataset, batch_size, base.drop_last, base.collate_fn, base.worker_init_fn, rank, size, seed
    )
    GatherForMetrics.install(accelerator)
    return PreparedLoader(StreamBatches(rounds, options), accelerator, dataset)
