"""The exceptions that mploader raises."""

from mploader.terminal import printable_lines, without_secrets


class Error(Exception):
    """The base class of the errors that mploader raises as it runs.

    An exception from one of your own functions keeps its type, and a wrong argument raises a plain
    `ValueError` or `TypeError`.

    Examples:
        >>> import mploader
        >>> try:
        ...     Dataset.from_text("missing.txt")
        ... except mploader.Error as error:
        ...     print(type(error).__name__)
        SourceError
    """

    def __init__(self, *args: object) -> None:
        # `repr` shows them as they are, and so do loggers and error trackers.
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class WorkerCrashed(Error):
    """An element kills every worker that tries it, or workers cannot start.

    A worker that dies once is replaced without an error.

    Examples:
        >>> import mploader, os
        >>> try:
        ...     with Loader(Dataset.range(1).map(lambda x: os._exit(1)), workers=1) as loader:
        ...         list(loader)
        ... except mploader.WorkerCrashed:
        ...     print("every try crashed")
        every try crashed
    """


class WorkerTimeout(Error, TimeoutError):
    """An element took longer than the loader's `timeout`, also on a second try.

    Examples:
        >>> import mploader, time
        >>> try:
        ...     with Loader(Dataset.from_source([60]).map(time.sleep), workers=1, timeout=0.1) as loader:
        ...         list(loader)
        ... except mploader.WorkerTimeout:
        ...     print("too slow")
        too slow
    """


class CheckpointError(Error):
    """A state is damaged, comes from a newer mploader, or belongs to another pipeline or other data.

    Examples:
        >>> import mploader
        >>> state = Loader(Dataset.range(8).batch(2), workers=0).state_dict()
        >>> try:
        ...     Loader(Dataset.range(9).shuffle(), workers=0).load_state_dict(state)
        ... except mploader.CheckpointError:
        ...     print("another pipeline")
        another pipeline
    """


class SourceError(Error):
    """A file is missing, damaged or out of reach, or its content is not what its source expects.

    Examples:
        >>> import mploader
        >>> try:
        ...     Dataset.from_jsonl("missing/*.jsonl")
        ... except mploader.SourceError:
        ...     print("no such files")
        no such files
    """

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
    """`Dataset.save` was given a folder that holds a finished store, or other files.

    Examples:
        >>> import mploader
        >>> for attempt in range(2):
        ...     try:
        ...         Dataset.range(3).save("numbers", workers=0)
        ...     except mploader.StoreExists:
        ...         print("already saved")
        already saved
    """


class WriteError(Error, OSError):
    """`Dataset.save` cannot write its files, as when the disk is full.

    Examples:
        >>> import mploader, pathlib
        >>> pathlib.Path("file").touch()
        >>> try:
        ...     Dataset.range(3).save("file/numbers", workers=0)
        ... except mploader.WriteError:
        ...     print("cannot make the folder")
        cannot make the folder
    """


class ElementError(Error, ValueError):
    """An op cannot work on an element's shape or value.

    Examples:
        >>> import mploader
        >>> try:
        ...     list(Dataset.from_source([[1], [2, 3]]).batch(2))
        ... except mploader.ElementError:
        ...     print("unequal shapes")
        unequal shapes
    """


class ChoiceNeeded(ElementError):
    """An element is sound, and an argument must say what to do with it. So it is never skipped."""


class ElementTypeError(Error, TypeError):
    """An op cannot work on an element's type.

    Examples:
        >>> import mploader
        >>> try:
        ...     list(Dataset.from_source([0.5]).unique())
        ... except mploader.ElementTypeError:
        ...     print("neither an integer nor a string")
        neither an integer nor a string
    """


class PicklingError(Error, TypeError):
    """A function or an element cannot be pickled, so it cannot be sent to another process.

    Examples:
        >>> import mploader, threading
        >>> lock = threading.Lock()
        >>> try:
        ...     with Loader(Dataset.range(3).map(lambda x: lock.locked()), workers=1) as loader:
        ...         list(loader)
        ... except mploader.PicklingError:
        ...     print("the function holds a lock")
        the function holds a lock
    """


def not_unpickled(holder: str, reason: str) -> PicklingError:
    return PicklingError(
        f"{holder} holds something that a worker cannot unpickle: {reason}. If a module or a file is "
        "missing there, make it reachable. Otherwise build the object in the worker, on first use "
        'or in worker_init, or pass start_method="fork".'
    )


class FunctionError(Error, RuntimeError):
    """One of your functions failed in a way that cannot be raised to you as it is.

    For example, it raised `StopIteration`, which would silently end your loop, or an exception
    whose class cannot be pickled. This error is also raised if a function draws random numbers
    where they cannot be seeded, as with `threads`.

    Examples:
        >>> import mploader
        >>> try:
        ...     list(Dataset.range(3).map(lambda x: next(iter([]))))
        ... except mploader.FunctionError:
        ...     print("it raised StopIteration")
        it raised StopIteration
    """
