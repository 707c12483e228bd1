"""Checks of arguments that only the methods of `Dataset` take."""

from __future__ import annotations

from typing import Any

from mploader.graph.node import Node, Pipeline


def nodes_of(what: str, datasets: Any) -> tuple[Node, ...]:
    if isinstance(datasets, Pipeline):
        raise TypeError(f"{what} needs a list of datasets, not one Dataset")
    datasets = list(datasets)
    if not datasets:
        raise ValueError(f"{what} needs at least one dataset")
    for dataset in datasets:
        if not isinstance(dataset, Pipeline):
            hint = "; group datasets in a tuple or a dict" if what == "zip" else ""
            raise TypeError(f"{what}: expected a Dataset, not {type(dataset).__name__}{hint}")
    return tuple(dataset._node for dataset in datasets)
