"""torch's default collation, as a column that is stacked straight into shared memory."""

from __future__ import annotations

from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils import collate, worker

from mploader.core import tensors
from mploader.core.columns import Column, Dense, Record, Rows
from mploader.core.packing import pack
from mploader.core.structure import Layout


def collated(samples: Any, collate_fn: Any) -> Column:
    """A column of one row, which is what `collate_fn(samples)` returns."""
    if collate_fn is default_collate and type(samples) is list and _has_stock_rules():
        return _as_torch_would(pack(Rows(samples), keep_order=False))
    return Rows([collate_fn(samples)])


def _has_stock_rules() -> bool:
    rules = collate.default_collate_fn_map.values()
    return all(getattr(rule, "__module__", "") in (collate.__name__, __name__) for rule in rules)


def _as_torch_would(column: Column, gather: type = list) -> Column:
    """torch leaves text in whatever gathered it: a list, or a tuple if it came out of a tuple."""
    if isinstance(column, Dense) and (column.holds_tensors or tensors.torch_has(column.dtype)):
        batch = column.reshaped((1, *column.shape))
        batch.form = column.form if column.holds_tensors else column.dtype.name
        return batch
    if isinstance(column, Record) and issubclass(column.layout.kind, (tuple, dict)):
        kind, keys = column.layout
        fields = [
            _as_torch_would(field, tuple if issubclass(kind, tuple) else list)
            for field in column.fields
        ]
        return Record(Layout(list if kind is tuple else kind, keys), fields, 1)
    return Rows([default_collate(gather(column.rows()))])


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
