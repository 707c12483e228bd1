"""Finding the pipeline that a command's TARGET names."""

import importlib
import inspect
import os
import sys
import types
from pathlib import Path
from typing import Any

import click
import cloudpickle

from mploader.cli import array_target
from mploader.cli.data_target import dataset_at
from mploader.dataset.dataset import Dataset
from mploader.distributed.group import away_from_job
from mploader.loader import Loader
from mploader.runtime.session import Session


def load(target: str, workers: int | str | None, world_size: int | None = None) -> Session:
    """A session for `target`, with that count of workers and as rank 0 of that many, if given."""
    return _session(target, _called(target), workers, world_size)


def load_to_profile(target: str, world_size: int | None) -> Any:
    """As `load`, but the drop-in is taken too."""
    found = _called(target)
    if not isinstance(found, getattr(sys.modules.get("mploader.torch"), "DataLoader", ())):
        return _session(target, found, None, world_size)
    if world_size is not None:
        raise click.UsageError("a DataLoader's sampler decides its ranks; leave out --world-size")
    return found


def load_to_trace(target: str) -> tuple[Session, bool]:
    """As `load`, for a job's code on a machine that cannot run the job; and whether it is a `Dataset`."""
    token = away_from_job.set(True)
    try:
        found = _called(target)
    finally:
        away_from_job.reset(token)
    return _session(target, found, None, None), isinstance(found, Dataset)


def _called(target: str) -> Any:
    found = _find(target)
    if not isinstance(found, (Dataset, Loader)) and callable(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise click.UsageError(
                f"{target} must be callable without arguments: {error}"
            ) from None
        found = found()
    return found


def _session(target: str, found: Any, workers: int | str | None, world_size: int | None) -> Session:
    if isinstance(found, Dataset):
        try:
            found = Loader(found, workers)
        except ValueError as error:  # From MPLOADER_WORKERS.
            raise click.UsageError(str(error)) from None
    elif not isinstance(found, Loader):
        raise click.UsageError(
            f"{target} is a {type(found).__name__}; name a Dataset, a Loader, or a function "
            "that returns one. `profile` also takes an mploader.torch.DataLoader"
        )
    elif workers is not None:
        found.resize(workers)
    session = Session.of(found)
    session.knows_rank = True
    return session if world_size is None else session.for_first_rank(world_size)


def _find(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if (
        not source
        or "://" in target
        or os.path.exists(target)
        or array_target.split(target)
        or not all(part.isidentifier() for part in name.split("."))
    ):
        return dataset_at(target)
    found = module = _run_file(source) if source.endswith(".py") else _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [
                key for key, value in vars(module).items() if isinstance(value, (Dataset, Loader))
            ]
            advice = (
                f"try {source}:{known[0]}" if known else "name a Dataset, a Loader or a function"
            )
            raise click.UsageError(f"{source} has no {name}; {advice}")
        found = getattr(found, part)
    return found


def _run_file(path: str) -> types.ModuleType:
    """Runs a file as Python runs a script, but not as `__main__`.

    Its module cannot be imported, so its functions go to workers by value and it runs only once.
    """
    if not os.path.isfile(path):
        raise click.UsageError(f"there is no file {path}; check the path")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    sys.argv = [path]
    module = sys.modules["mploader_target"] = types.ModuleType("mploader_target")
    module.__file__ = os.path.abspath(path)
    cloudpickle.register_pickle_by_value(module)
    exec(compile(Path(path).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    missing = click.UsageError(f"there is no module {name}; for a file, write file.py:name")
    if not all(part.isidentifier() for part in name.split(".")):
        raise missing
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise
