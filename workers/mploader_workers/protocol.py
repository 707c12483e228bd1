"""What a pool runs, and what it reports. Every back end speaks this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mploader_workers.transport.channel import Payload, Serialized

HEARTBEAT_BYTES = 256

Clone = Callable[[Any], Any]
"""Pickles a value as a reply would be, and unpickles it."""


class OpenTask(Protocol):
    """A piece of work that a worker advances one turn at a time."""

    def advance(self, send: Callable[[Payload], None], clone: Clone) -> bool:
        """Works for a bounded time, sends one reply, and returns whether the work is finished.

        If `send` raises, nothing was sent.
        """

    def close(self) -> None: ...


class Job(Protocol):
    """What all the workers of a pool have in common. It is sent to them once."""

    def start(self, index: int, heartbeat: Any) -> None:
        """Called in each new worker. `heartbeat` is memory that the pool's owner can always read."""

    def open(self, task: int, serialized: Serialized) -> OpenTask: ...

    def reduce(self, value: Any) -> Any:
        """Special ways to pickle values, as in `Pickler.reducer_override`."""


class Started(NamedTuple):
    """A worker is ready for turns."""

    worker: int
    pid: int


class Replied(NamedTuple):
    """A worker has finished a turn. One for a task that was cancelled has an empty body."""

    worker: int
    task: int
    result: Serialized
    began: float
    """By `time.perf_counter`, which the processes of one machine share."""
    seconds: float
    cpu_seconds: float


@dataclass
class Died:
    """`status` is an exit code, or minus a signal. `stack` is what Python was doing, if known."""

    worker: int
    status: int
    heartbeat: bytes
    stack: str = ""
    error: Any = None
    """If it could not start: the exception, serialized, and its traceback as text."""
    out_of_memory: bool = False
    reason: str = ""
    """How it ended, from a back end that knows no exit status."""


class Delayed(NamedTuple):
    """There is no room for a worker at present. It may still start."""

    worker: int
    reason: str


class Traced(NamedTuple):
    """The answer to `trace`."""

    worker: int
    stack: str


Event = Started | Delayed | Replied | Died | Traced


class ClusterGone(ConnectionError):
    """The cluster that a pool's workers ran in has been shut down."""


class Pool(Protocol):
    """Workers, known by numbers that are never used twice. One thread calls all but `wake`."""

    hold_bytes: int
    """Once more shared memory than this is held through replies, later ones are copies."""
    turn_cost: float
    """Roughly the seconds of CPU that one turn and its reply take in this process."""

    def spawn(self, worker: int, index: int) -> None:
        """Starts a worker. `Started` or `Died` follows."""

    def advance(self, worker: int, task: int, opening: Payload | None) -> None:
        """Has a task advanced by one turn, after opening it if it is new. `Replied` follows."""

    def cancel(self, worker: int, task: int) -> None: ...

    def kill(self, worker: int) -> None:
        """`Died` follows."""

    def retire(self, worker: int) -> None:
        """As `kill`, for an idle worker, which may get a moment to clean up."""

    def trace(self, worker: int) -> None:
        """Asks for a worker's Python stack. `Traced` follows."""

    def heartbeat(self, worker: int) -> bytes: ...

    def wait(self, seconds: float) -> list[Event]:
        """What has happened. Waits up to `seconds` if nothing has, unless woken."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """Ends all workers, whatever they are doing."""
