"""`gather_for_metrics` for batches of any size, of which some are only padding."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from mploader.hf.prepared import is_uneven


class GatherForMetrics:
    """Stands in for an accelerator's method, which can only cut the end off equal batches."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._stock: Callable[..., Any] = accelerator.gather_for_metrics

    @classmethod
    def install(cls, accelerator: Any) -> None:
        if not isinstance(accelerator.gather_for_metrics, cls):
            accelerator.gather_for_metrics = cls(accelerator)

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        loader = self._accelerator.gradient_state.active_dataloader
        if not is_uneven(loader) or self._accelerator.num_processes == 1:
            return self._stock(input_data, use_gather_object=use_gather_object)
        if use_gather_object or not _is_all_tensors(input_data):
            return gather_object(
                input_data[: loader.real_rows] if loader.real_rows is not None else input_data
            )
        return recursively_apply(
            lambda tensor: self._gathered(tensor, loader.real_rows), input_data
        )

    def _gathered(self, tensor: Any, real_rows: int | None) -> Any:
        own = torch.atleast_1d(tensor)[:real_rows]
        counts = self._accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = torch.cat([own, own.new_zeros((max(*counts, 1) - len(own), *own.shape[1:]))])
        parts = self._accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
