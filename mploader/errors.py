"""The exceptions that mploader raises."""

from mploader.terminal import printable_lines, without_secrets


class Error(Exception):
    """The base class of mploader's own errors."""

    def __init__(self, *args: object) -> None:
        # `repr` shows them as they are, and so do loggers and error trackers.
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class WorkerCrashed(Error):
    """An element kills every worker that tries it, or workers cannot start."""


class WorkerTimeout(Error, TimeoutError):
    """An element took longer than the loader's `timeout`."""


class CheckpointError(Error):
    """A state is damaged, too new, or belongs to another pipeline."""


class SourceError(Error):
    """A file is missing, or its content is not what its source expects."""

    _in_transport = False


def transport_error(message: str) -> SourceError:
    """For a file that is out of reach, or has changed. It may be sound, so it is never skipped."""
    error = SourceError(message)
    error._in_transport = True
    return error


def is_transport_error(error: BaseException) -> bool:
    return isinstance(error, SourceError) and error._in_transport


class OldLibrary(Error):
    """A library is older than a feature needs. No element is at fault, so it is never skipped."""


class StoreExists(Error, FileExistsError):
    """`save` would overwrite something."""


class WriteError(Error, OSError):
    """A store cannot be written, as when the disk is full."""


class ElementError(Error, ValueError):
    """An op cannot work on elements of this shape or value."""


class ChoiceNeeded(ElementError):
    """An element is sound, and an argument must say what to do with it. So it is never skipped."""


class ElementTypeError(Error, TypeError):
    """An op cannot work on elements of this type."""


class PicklingError(Error, TypeError):
    """A function or an element cannot be sent to another process."""


def not_unpickled(holder: str, reason: str) -> PicklingError:
    return PicklingError(
        f"{holder} holds something that a worker cannot unpickle: {reason}. If a module or a file is "
        "missing there, make it reachable. Otherwise build the object in the worker, on first use "
        'or in worker_init, or pass start_method="fork".'
    )


class FunctionError(Error, RuntimeError):
    """Stands in for an exception of the user's that cannot be raised as it is."""
