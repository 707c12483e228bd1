"""Looking into the user's functions, and telling their modules from libraries."""

import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from mploader_workers.serialization.installed import is_installed

_OURS = ("mploader", "mploader_workers")


def nested_codes(code: CodeType) -> list[CodeType]:
    """It, and those of the functions, classes and comprehensions inside it."""
    codes = [code]
    for each in codes:
        codes += [const for const in each.co_consts if isinstance(const, CodeType)]
    return codes


def closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def is_library(module: Any) -> bool:
    """Whether a module of this name is installed, and not as an editable package.

    This imports nothing. mploader counts however it is installed, since it is slow to search whole.
    """
    if not isinstance(module, str):
        return False
    package = module.partition(".")[0]
    if package in _OURS or package in sys.builtin_module_names:
        return True
    if package in ("", "__main__"):
        return False
    if (loaded := sys.modules.get(module) or sys.modules.get(package)) is not None:
        paths = [vars(loaded).get("__file__"), *vars(loaded).get("__path__", ())]
    elif (spec := importlib.util.find_spec(package)) is not None:
        paths = [spec.has_location and spec.origin, *(spec.submodule_search_locations or ())]
    else:
        paths = []
    if (path := next(filter(None, paths), None)) is not None:
        return is_installed(path)
    # A module with no file is built into Python or into the package above it, or was made by hand.
    return package in sys.stdlib_module_names or (package != module and is_library(package))


@functools.cache
def version_of(package: str) -> Any:
    """None if nothing says which version of this library is installed."""
    if package in _OURS:
        return sys.modules["mploader"].__version__
    if package in sys.stdlib_module_names or package in sys.builtin_module_names:
        return sys.implementation.cache_tag
    from importlib import metadata

    try:
        found = [metadata.distribution(package)]
    except metadata.PackageNotFoundError:
        found = list(map(metadata.distribution, sorted(set(_distributions().get(package, ())))))
    return tuple((each.version, _build_of(each)) for each in found) or None


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    from importlib import metadata

    return metadata.packages_distributions()


def _build_of(distribution: Any) -> str | None:
    """What is installed from a folder or a repository changes without a new version number."""
    if distribution.read_text("direct_url.json") is None:
        return None
    lines = (distribution.read_text("RECORD") or "").splitlines()
    code = sorted(line for line in lines if line.partition(",")[0].endswith((".py", ".so")))
    return hashlib.sha256("\n".join(code).encode()).hexdigest()
