"""What can be wrong with a file, and the SourceError that says so."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mploader.errors import SourceError


class Damage(Exception):
    """Something is wrong with a record. Whoever knows its file and number makes the SourceError."""


def require(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SourceError(f"{purpose} needs {package}; run `pip install {package}`") from None


@contextmanager
def reaching(place: object) -> Iterator[None]:
    """Turns whatever goes wrong inside into a SourceError that names the place."""
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        raise source_error(place, error) from error


def source_error(place: object, error: BaseException) -> SourceError:
    text = str(error) if isinstance(error, Damage) else f"{type(error).__name__}: {error}"
    if isinstance(error, EOFError):
        text = f"the file is cut off ({error})"
    return SourceError(f"{place}: {text}")
