"""What can be wrong with a file, and the SourceError that says so."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mploader.errors import SourceError, is_transport_error, transport_error
from mploader.graph import Failure
from mploader.graph.failure import (
    SHORTAGES,
    ReadError,
    Severity,
    is_transport_fault,
    shortage_advice,
)
from mploader.io.remote.retries import Changed
from mploader.terminal import printable


class Damage(ReadError):
    """Something is wrong with a record. Whoever knows its file and number makes the SourceError."""

    def __str__(self) -> str:
        return printable(super().__str__())


class TooLarge(Damage):
    """A record is over a limit that the user can raise. It may be sound, so it is not skipped unasked."""

    is_too_large = True


class Refusal(Damage):
    """The data is sound, and the user must say how to read it. So it is never skipped."""

    is_sound = True


class Misreading(Refusal):
    """A file is written in another way than it is read. Under an old state, that is plain Damage.

    A scan therefore counts it as a record: it may run before the loader is given its state.
    """


def require(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SourceError(f"{purpose} needs {package}; run `pip install {package}`") from None


@contextmanager
def reaching(location: object) -> Iterator[None]:
    """Turns whatever goes wrong inside into a SourceError that names the location."""
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        raise source_error(location, error) from error


def source_error(location: object, error: BaseException) -> SourceError:
    if isinstance(error, SourceError) and is_transport_error(error):
        return error
    text = str(error) if isinstance(error, Damage) else f"{type(error).__name__}: {error}"
    if isinstance(error, Changed):
        return transport_error(printable(f"{location}: {error}"))
    if isinstance(error, EOFError):
        text = f"the file is cut off ({error})"
    if advice := _shortage_advice(error):
        text = f"{text.removesuffix(': ')}. The file is not at fault: {advice}"
    result = SourceError(printable(f"{location}: {text}"))
    result.__cause__ = error if advice else None
    return result


def _shortage_advice(error: BaseException) -> str | None:
    is_zstds = "Allocation error" in str(error)  # It raises no MemoryError.
    return SHORTAGES[errno.ENOMEM] if is_zstds else shortage_advice(error)


def is_transient(error: BaseException) -> bool:
    """Whether the same read may succeed later. Nothing may be kept or skipped because of such an error."""
    return bool(_shortage_advice(error)) or is_transport_fault(error) or isinstance(error, Changed)


def note_read_error(error: Exception) -> Exception:
    """For what a decompressor or a file system raised. Their errors have no base class in common."""
    vars(error)["_in_reading"] = True
    return error


def is_read_error(error: BaseException) -> bool:
    """Whether a file or the way to it is at fault, and not the code that reads it."""
    return isinstance(error, (Damage, SourceError, OSError)) or "_in_reading" in vars(error)


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """For a look at a file whose trouble is reported when it is read in earnest."""
    try:
        yield
    except Exception as error:
        if not (is_read_error(error) or is_transient(error)):
            raise


def source_failure(location: object, error: BaseException) -> Failure:
    named = error if isinstance(error, SourceError) else source_error(location, error)
    return failure_for(named, error)


def failure_for(error: SourceError, cause: BaseException) -> Failure:
    failure = Failure(error, Severity.TRANSIENT if is_transient(cause) else Severity.ELEMENT)
    failure.heed(cause)
    return failure


def lasting(location: object, error: BaseException) -> SourceError:
    """The error to keep instead of a file's content. One that may pass is raised instead."""
    if is_transient(error):
        raise source_error(location, error)
    return source_error(location, error)
