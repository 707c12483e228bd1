"""The life cycle of a running pipeline, which `Loader`, the drop-in and the commands share."""

import weakref
from collections import deque
from collections.abc import Callable

from mploader.graph import Position
from mploader.graph.node import Node
from mploader.runtime.counters import Span
from mploader.runtime.delivery.iterator import Delivery
from mploader.runtime.engine import Engine
from mploader.runtime.pool.autoscaler import PoolSize
from mploader.runtime.pool.starting import Settings
from mploader.tools.profiling.stats import Stats, take_stats
from mploader.tools.sharing import control


class Session:
    """Runs one epoch of `root` at a time. Its workers end when it is closed or dropped."""

    def __init__(self, root: Node, workers: int | None, settings: Settings) -> None:
        self.root, self.settings = root, settings
        self._engine = Engine(root, workers, settings)
        self._delivery: Delivery | None = None
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def size(self) -> PoolSize:
        return self._engine.size

    def start_epoch(self, epoch: int, position: Position) -> Delivery:
        """The iterators of any earlier one find its end."""
        self.end_epoch()
        self._delivery = self._engine.deliver(epoch, position)
        control.announce(self._engine)
        return self._delivery

    def end_epoch(self, reason: str | None = None) -> None:
        """Has its iterators raise an error with `reason`, or else find the end."""
        if self._delivery is not None:
            self._delivery.end(reason)

    def stop_after(self, epoch: int) -> None:
        """Keeps the workers from starting early on the epoch after this one."""
        self._engine.last_epoch = epoch

    def resize(self, workers: int | None) -> None:
        self._engine.resize(workers)

    def start_workers(self) -> list[int]:
        """Waits until they are there, and gives their process ids."""
        return self._engine.pids()

    def stats(self) -> Stats:
        return take_stats(self._engine)

    def record_timeline(self, spans: deque[Span] | None) -> None:
        self._engine.counters.record_timeline(spans)

    def on_close(self, action: Callable[[], None]) -> None:
        self._engine.on_close.append(action)

    def close(self) -> None:
        self._engine.closed = True
        self.end_epoch("the loader is closed")
        self._finalizer()
