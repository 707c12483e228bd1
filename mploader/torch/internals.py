"""All that we use of torch's private names, so that a new release of torch is checked here."""

import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils import collate, pin_memory, worker


def index_sampler(loader: Any) -> Any:
    """What gives the index or the indices of each batch."""
    return loader._index_sampler


def promised_length(loader: Any) -> Any:
    """What an iterable dataset said when `len(loader)` was called, or None."""
    return loader._IterableDataset_len_called


def leaves_of(structure: Any) -> list[Any]:
    """As Lightning finds the loaders in what a job gives it."""
    return list(tree_leaves(structure))


def store_of(group: Any) -> Any:
    """torch 2.6 has no `get_group_store`."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def checkpoint_being_loaded() -> tuple[list[tuple[str | int, ...]], int] | None:
    """Inside `torch.distributed.checkpoint.load`: the stored paths of the entry that it is busy with,
    and how many ranks wrote files.
    """
    frame: Any = sys._getframe()
    load = "torch.distributed.checkpoint.state_dict_loader", "load"
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != load:
        frame = frame.f_back
    if frame is None or not {"storage_reader", "key"} <= frame.f_locals.keys():
        return None
    try:
        metadata = frame.f_locals["storage_reader"].read_metadata()
    except OSError:  # torch reports that, unless each rank has metadata of its own.
        return None
    key, paths, places = str(frame.f_locals["key"]), metadata.planner_data, metadata.storage_data
    if not isinstance(paths, dict) or not isinstance(places, dict):
        return None
    # Files are named by rank and thread, as in "__3_0.distcp".
    writers = {getattr(each, "relative_path", "").rpartition("_")[0] for each in places.values()}
    return [path for path in paths.values() if path[0] == key], len(writers)


def pinned(element: Any) -> Any:
    return pin_memory.pin_memory(element)


def library_path() -> str:
    """The extension module, through which all the libraries that torch is linked with are found."""
    return str(torch._C.__file__)


def dense_parts(tensor: Any) -> list[Any]:
    """The ordinary tensors that hold a tensor's memory."""
    if tensor.is_sparse:  # Its public accessors refuse one that is not coalesced.
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values(), tensor.offsets()] if tensor.layout is torch.jagged else [tensor]


def numpy_seed(base_seed: int, index: int) -> Any:
    return worker._generate_state(base_seed, index)


def set_worker_info(index: int, count: int, seed: int, dataset: Any) -> None:
    worker._worker_info = worker.WorkerInfo(id=index, num_workers=count, seed=seed, dataset=dataset)


def has_stock_rules() -> bool:
    rules = collate.default_collate_fn_map.values()
    return all(getattr(rule, "__module__", "") in (collate.__name__, __name__) for rule in rules)


def keep_out_of_dev_shm() -> None:
    """In a worker, torch's collation would stack into /dev/shm, which we would only copy from."""
    for kind, rule in list(collate.default_collate_fn_map.items()):
        if rule is collate.collate_tensor_fn:
            collate.default_collate_fn_map[kind] = _stack_privately


def _stack_privately(batch: Any, **options: Any) -> Any:
    info, worker._worker_info = worker._worker_info, None
    try:
        return collate.collate_tensor_fn(batch, **options)
    finally:
        worker._worker_info = info
