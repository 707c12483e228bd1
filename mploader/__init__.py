"""A multiprocess data loader whose output is the same at any worker count."""

from mploader.core.errors import CheckpointError, Error, SourceError, WorkerCrashed, WorkerTimeout
from mploader.dataset import AUTOTUNE, Dataset, sleep
from mploader.loader import Loader
from mploader.sharing.client import connect
from mploader.sources.example import parse_example

__all__ = [
    "AUTOTUNE",
    "CheckpointError",
    "Dataset",
    "Error",
    "Loader",
    "SourceError",
    "WorkerCrashed",
    "WorkerTimeout",
    "connect",
    "parse_example",
    "sleep",
]
