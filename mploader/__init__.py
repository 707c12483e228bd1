"""A multiprocess data loader whose output is the same at any worker count."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mploader.errors import (
    CheckpointError,
    ElementError,
    ElementTypeError,
    Error,
    FunctionError,
    PicklingError,
    SourceError,
    StoreExists,
    WorkerCrashed,
    WorkerTimeout,
    WriteError,
)

if TYPE_CHECKING:
    from mploader.checkpoint.lane_states import merge_states
    from mploader.data.elements.ragged import Ragged
    from mploader.dataset.dataset import Dataset, sleep
    from mploader.dataset.transformations import AUTOTUNE
    from mploader.graph.lineage import Origin
    from mploader.io.opening import open_file
    from mploader.loader import Loader
    from mploader.sources.formats.example.parse import Feature, parse_example
    from mploader.tools.sharing.shared_loader import connect

__version__ = "0.2.0"

__all__ = [
    "AUTOTUNE",
    "CheckpointError",
    "Dataset",
    "ElementError",
    "ElementTypeError",
    "Error",
    "Feature",
    "FunctionError",
    "Loader",
    "Origin",
    "PicklingError",
    "Ragged",
    "SourceError",
    "StoreExists",
    "WorkerCrashed",
    "WorkerTimeout",
    "WriteError",
    "connect",
    "merge_states",
    "open_file",
    "parse_example",
    "sleep",
]

_HOMES = {
    "AUTOTUNE": "dataset.transformations",
    "Dataset": "dataset.dataset",
    "Feature": "sources.formats.example.parse",
    "Loader": "loader",
    "Origin": "graph.lineage",
    "Ragged": "data.elements.ragged",
    "connect": "tools.sharing.shared_loader",
    "merge_states": "checkpoint.lane_states",
    "open_file": "io.opening",
    "parse_example": "sources.formats.example.parse",
    "sleep": "dataset.dataset",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since a worker needs few of these and must start quickly."""
    if name in ("audio", "hf", "text", "video", "vision"):
        return import_module(f"mploader.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'mploader' has no attribute {name!r}")
    return getattr(import_module(f"mploader.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
