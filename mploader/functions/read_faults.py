"""Failed reads of open files, kept so that a library cannot hide them.

A decoder in C reads a file through a callback. If that raises, the decoder may report damage, or take
it for the end of the file and return what it has.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from mploader.errors import is_transport_error


class ReadFaults:
    """Collects those of the calls inside its `with` block, each under the number that `row` gives."""

    __slots__ = ("_row", "_token", "noted")

    def __init__(self, row: Callable[[], int] = int) -> None:
        self._row, self.noted = row, list[tuple[int, BaseException, object]]()

    def __enter__(self) -> ReadFaults:
        self._token = _innermost.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _innermost.reset(self._token)
        self._row = int  # A file that is kept open must not keep a chunk's results.

    def note(self, error: BaseException, file: object) -> None:
        self.noted.append((self._row(), error, file))

    def forget(self, file: object) -> None:
        self.noted = [each for each in self.noted if each[2] is not file]

    def by_row(self) -> dict[int, BaseException]:
        """The first of each row."""
        return {row: error for row, error, _ in reversed(self.noted)}

    def take(self) -> BaseException | None:
        """The first, and it forgets them all."""
        noted, self.noted = self.noted, []
        return noted[0][1] if noted else None

    def raise_outage_of(self, file: object) -> None:
        """FFmpeg reads on after an error, and each read would use up its retries in vain."""
        for _, error, where in self.noted:
            if where is file and is_transport_error(error):
                raise error

    def check(self) -> None:
        if self.noted:
            raise self.noted[0][1]


class RaisingReadFaults(ReadFaults):
    """Raises the first at the end of its block, in place of a result or another error."""

    __slots__ = ()

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        if not isinstance(exc_info[1], KeyboardInterrupt):
            self.check()


_innermost: ContextVar[ReadFaults] = ContextVar("mploader read faults")


def collecting() -> ReadFaults | None:
    """That of the block which this thread or task is in."""
    return _innermost.get(None)
