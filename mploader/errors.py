"""The exceptions that mploader raises."""


class Error(Exception):
    """The base class of mploader's own errors."""


class WorkerCrashed(Error):
    """An element kills every worker that tries it, or workers cannot start."""


class WorkerTimeout(Error, TimeoutError):
    """An element took longer than the loader's `timeout`."""


class CheckpointError(Error):
    """A state is damaged, too new, or belongs to another pipeline."""


class SourceError(Error):
    """A file is missing, or its content is not what its source expects."""


class ElementError(Error, ValueError):
    """An op cannot work on elements of this shape or value."""


class ElementTypeError(Error, TypeError):
    """An op cannot work on elements of this type."""


class PicklingError(Error, TypeError):
    """A function or an element cannot be sent to another process."""


class FunctionError(Error, RuntimeError):
    """Stands in for an exception of the user's that cannot be raised as it is."""
