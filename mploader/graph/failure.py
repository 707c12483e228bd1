"""A failed element.

A failure takes the place of the element that could not be made and travels down the pipeline like
any other. So it is raised at its position in the stream, and only if the consumer gets that far.
"""

from __future__ import annotations

import copy
import errno
import reprlib
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from mploader.errors import ChoiceNeeded, FunctionError, OldLibrary, is_transport_error
from mploader.terminal import printable, printable_lines, without_secrets

SHORTAGES: dict[int | None, str] = {
    errno.EMFILE: "this process may open no more files, so raise `ulimit -n`, or use fewer workers",
    errno.ENFILE: "the whole machine may open no more files, so raise `sysctl fs.file-max`, or use "
    "fewer workers",
    errno.ENOMEM: "memory has run out, so free some, or use fewer workers or a smaller `memory`",
}
"""What to do about each lack of resources, by errno."""
_MOST_CAUSES = 8
_OUTAGE_NAMES = ("ConnectionError", "ConnectError", "Timeout", "TimeoutError")
_BUSY = (408, 429, 502, 503, 504)


class RaisedAt(Exception):
    """Chained to an error as its cause, to show where it was raised."""


class ReadError(Exception):
    """What `Failure` must know of the errors in `io/damage.py`, which may be the causes of others."""

    is_too_large = is_sound = False


class Severity(IntEnum):
    ELEMENT = 0
    """One element is lost. `ignore_errors` may skip it."""
    UNSKIPPABLE = 1
    """One element is lost, through no fault of the data."""
    TRANSIENT = 2
    """The stream ends here, but opening it again may get further."""
    FATAL = 3


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_CAUSES):
        if error is None:
            return
        yield error
        error = error.__cause__


def shortage_advice(error: BaseException) -> str | None:
    """None unless it comes of a lack of descriptors or memory."""
    for each in _causes(error):
        if isinstance(each, MemoryError):
            return SHORTAGES[errno.ENOMEM]
        if isinstance(each, OSError) and each.errno in SHORTAGES:
            return SHORTAGES[each.errno]
    return None


def is_shortage(error: BaseException) -> bool:
    """A lack of descriptors or memory says nothing about the data."""
    return shortage_advice(error) is not None


def is_transport_fault(error: BaseException) -> bool:
    return any(map(is_transport_error, _causes(error)))


def _is_outage(error: BaseException | None) -> bool:
    """Whether a service could not be reached. HTTP clients wrap that in errors of their own."""
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        if isinstance(error, (ConnectionError, TimeoutError, socket.gaierror)) or any(
            kind.__name__.endswith(_OUTAGE_NAMES) for kind in type(error).__mro__
        ):
            return True
        fields = vars(error)
        if fields.get("code") in _BUSY and type(error).__name__ == "HTTPError":
            return True
        if getattr(fields.get("response"), "status_code", None) in _BUSY:
            return True
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return False


def _only_failed_here(error: BaseException) -> bool:
    """An array that was read-only is writable once it has passed between processes."""
    return type(error) is ValueError and _text(error).endswith("is read-only")


class Failure:
    """An error, and its op and element. `sharpen` can rewrite `where`, at a cost, to be more exact."""

    __slots__ = ("costs_batch", "error", "is_too_large", "severity", "sharpen", "trace", "where")

    def __init__(
        self,
        error: BaseException,
        severity: Severity = Severity.ELEMENT,
        where: str = "",
        trace: str = "",
    ) -> None:
        self.error = (
            error if isinstance(error, Exception) and not _ends_loops(error) else _wrap(error)
        )
        is_sound = is_shortage(error) or _is_outage(error) or _only_failed_here(error)
        is_sound = is_sound or isinstance(error, OldLibrary)
        self.severity = max(severity, Severity.UNSKIPPABLE) if is_sound else severity
        self.costs_batch = self.is_too_large = False
        self.heed(error)
        if is_transport_fault(error):
            self.severity = max(severity, Severity.TRANSIENT)
        self.where = where
        self.trace = trace
        self.sharpen: Callable[[str], str] | None = None

    def heed(self, cause: BaseException) -> None:
        """Takes over what a reader has said of the error, also from inside the user's function."""
        for each in _causes(cause):
            if isinstance(each, ChoiceNeeded):
                self.severity = max(self.severity, Severity.UNSKIPPABLE)
            if isinstance(each, ReadError):
                self.is_too_large |= each.is_too_large
                if each.is_sound:
                    self.severity = max(self.severity, Severity.UNSKIPPABLE)

    @property
    def fatal(self) -> bool:
        """Whether it ends its stream."""
        return self.severity >= Severity.TRANSIENT

    def __str__(self) -> str:
        summary = _summary(self.error)
        return f"{summary} ({self.where})" if self.where else summary

    def __deepcopy__(self, memo: dict[int, Any]) -> Failure:
        return self

    def noting(self, remark: str) -> Failure:
        """The same failure, with more to say about where it happened."""
        failure = copy.copy(self)
        failure.where = f"{self.where or 'for one element'}, {remark}"
        return failure

    def exception(self) -> BaseException:
        """The error, annotated for the user."""
        error = self.error
        note = printable(f"Raised {self.sharpen(self.where) if self.sharpen else self.where}")
        notes = vars(error).setdefault("__notes__", []) if self.where else [note]
        if note in notes:
            return error
        notes.append(note)
        # Python 3.10 does not print notes.
        if self.trace or sys.version_info < (3, 11):
            cause = RaisedAt(printable_lines(f"{note}\n{self.trace}".rstrip()))
            cause.__cause__ = error.__cause__ or error.__context__
            BaseException.__setattr__(error, "__cause__", cause)
        return error

    def portable(self, clone: Callable[[Any], Any]) -> Failure:
        """An equal failure that survives `clone`, which pickles and unpickles its argument."""
        error = self.error
        trace = self.trace or "".join(traceback.format_exception(error))
        candidates: list[Any] = [error, _Bare(type(error), error.args, vars(error))]
        kept = {name: value for name, value in vars(error).items() if _survives(value, clone)}
        candidates.append(_Bare(type(error), error.args, kept))
        candidates.append(_Bare(type(error), (_text(error),), kept))
        chosen = next((c for c in candidates if _stands_for(c, error, clone)), None)
        failure = copy.copy(self)
        failure.error = FunctionError(_summary(error)) if chosen is None else chosen
        failure.trace = trace
        return failure


class _Bare:
    """Unpickles as an exception, without a call to an `__init__` that may want other arguments."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_exception, self.parts


def _bare_exception(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(kind)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error


def _survives(value: Any, clone: Callable[[Any], Any]) -> bool:
    try:
        clone(value)
    except Exception:
        return False
    return True


def _stands_for(candidate: Any, error: BaseException, clone: Callable[[Any], Any]) -> bool:
    try:
        twin = clone(candidate)
        return type(twin) is type(error) and str(twin) == _text(error)
    except Exception:
        return False


def _ends_loops(error: BaseException) -> bool:
    return isinstance(error, (StopIteration, StopAsyncIteration))


def _wrap(error: BaseException) -> BaseException:
    wrapper = FunctionError(
        f"the function raised {_summary(error)}. That cannot end a dataset; "
        "use take_while or filter to end it or to drop elements."
    )
    wrapper.__cause__ = error
    return wrapper


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<no text>"


def _summary(error: BaseException) -> str:
    text = _text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class _Preview(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = 160
        self.maxother = 60
        self.maxlevel = 2

    def repr1(self, x: Any, level: int) -> str:
        if type(x) is str:
            x = without_secrets(x)  # Before it is cut, and no longer looks like a URL.
        if isinstance(x, np.ndarray):
            return f"<{x.dtype} array of shape {x.shape}>"
        return super().repr1(x.item() if isinstance(x, np.generic) else x, level)


preview = _Preview().repr
