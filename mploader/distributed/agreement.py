"""How ranks with finite lanes agree on their last step, in a thread of their own.

In rounds, each rank tells all others which epoch it is in, and how far it has read ahead there. What
a rank has said of an epoch stays true, and all ranks hear every round, so all reach the same verdict.
A rank joins a round when it has news, and else after a short while, so that none waits on an idle one.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mploader.data.columns.types import Array
from mploader.distributed.group import Channel, Group
from mploader.distributed.waits import Missing, Wait, closed_by
from mploader.errors import Error
from mploader.graph.node import MAX_LENGTH
from mploader.plan.nodes.lane_steps import Standing
from mploader.runtime.delivery.iterator import ConsumerCounters

_QUIET_SECONDS = 0.002, 0.05
"""The least and the most time for which a rank without news keeps the others waiting."""
_ABSENT_SECONDS = 3.0
"""After this, the others go on without a rank that has left their epoch."""
_CLOSING_SECONDS = 2.0
_EPOCHS_KEPT = 8
_ADVICE = (
    "With finite lanes, all ranks must make their loaders in the same order, and iterate together "
    "from the same epoch and state. If they do, that rank is slow, stuck or gone."
)

Epoch = tuple[int, int]
"""Its pass key, and where the ranks resumed it."""

_uses: Counter[tuple[str, tuple[int, ...]]] = Counter()


def _signed(pass_key: int) -> int:
    return pass_key >> 1


class _Report(NamedTuple):
    pass_key: int = 0
    resumed_at: int = -1
    reach: int = 0
    ended: int = False
    reading: int = True
    closing: int = False


class _Tally:
    """What each rank has said of one epoch."""

    def __init__(self, size: int) -> None:
        self.reach, self.ended = np.zeros(size, np.int64), np.zeros(size, bool)

    def standing(self, counted: Array) -> Standing:
        reach, ended = self.reach[counted | self.ended], self.ended[counted | self.ended]
        least = int(reach.min())
        return Standing(
            least, int(self.reach.max()), bool((ended & (reach == least)).any()), bool(ended.all())
        )


class Agreement:
    """Implements `Peers`. With `fills`, a rank needs the others only once its own lanes have ended."""

    def __init__(self, group: Group, fills: bool) -> None:
        self._group, self._fills = group, fills
        self.consumer = ConsumerCounters()
        """The loader's. Its read-ahead also waits for other ranks, which is no cause for alarm."""
        self._channel: Channel | None = None
        self._wait: tuple[float, Wait] | None = None
        """With the time since which the consumer has waited."""
        self._own = _Report()
        self._wake: Callable[[], None] | None = None
        self._tallies: dict[Epoch, _Tally] = {}
        self._seen = np.zeros(group.size, bool)
        """Which ranks have been in this one's epoch since it came there."""
        self._left_at = np.full(group.size, np.inf)
        self._trouble: str | None = None
        self._iteration = 0
        self._news = threading.Event()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def open(self, name: str) -> None:
        """For a pipeline that will report. The ranks connect at the first report."""
        # A group's ranks make like loaders in the same order, whatever some do in other groups.
        _uses[name, self._group.members] += 1
        self._channel = self._group.channel(f"{name}/{_uses[name, self._group.members]}")

    def report(
        self, epoch: Epoch, reach: int, ended: bool, wake: Callable[[], None] | None
    ) -> Standing:
        epoch = _signed(epoch[0]), epoch[1]
        with self._lock:
            is_new = epoch != self._own[:2]
            self._say(pass_key=epoch[0], resumed_at=epoch[1], reach=reach, ended=ended)
            if is_new:
                self._enter()
            self._wake = wake
            if self._thread is None and not self._own.closing:
                self._thread = threading.Thread(
                    target=self._main, args=[self._channel], name="mploader ranks", daemon=True
                )
                self._thread.start()
            return self._standing()._replace(trouble=self._trouble)

    def _counted(self) -> Array:
        counted = self._left_at > time.monotonic() - _ABSENT_SECONDS
        counted[self._group.rank] = True
        return counted

    def _standing(self) -> Standing:
        tally = self._tallies.get(self._own[:2])
        return Standing() if tally is None else tally.standing(self._counted())

    def _enter(self) -> None:
        self._seen[:], self._left_at[:] = False, np.inf
        self._say(reading=True)

    def _say(self, **changes: int) -> None:
        if (own := self._own._replace(**changes)) != self._own:
            self._own = own
            self._news.set()

    def start_reading(self, pass_key: int) -> Callable[[], None]:
        """Returns what to call if the consumer drops that iteration."""
        with self._lock:
            self._iteration += 1
            self._enter()
            return partial(self._stop_reading, self._iteration, _signed(pass_key))

    def _stop_reading(self, iteration: int, pass_key: int) -> None:
        with self._lock:
            if (iteration, pass_key) == (self._iteration, self._own.pass_key):
                self._say(reading=False)

    def close(self) -> None:
        """Never waits long, whatever has become of the other ranks."""
        with self._lock:
            self._say(closing=True)
        if self._thread is None:
            if (channel := self._channel) is not None:
                channel.leave()
        elif self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_SECONDS)

    def _main(self, channel: Channel) -> None:
        try:
            channel.connect(partial(self._while_connecting, channel.timeout))
            self._run_rounds(channel)
        except Error as error:
            trouble = str(error)
        except Exception as error:
            trouble = f"another rank has died or cannot be reached ({error})"
        self._trouble = f"the ranks cannot agree on their last step: {trouble}"
        self._tell()
        channel.leave()

    def _while_connecting(self, timeout: float, missing: Missing) -> None:
        if self._own.closing:
            raise closed_by(self._group.members[self._group.rank])
        self._check_wait(timeout, missing)

    def _run_rounds(self, channel: Channel) -> NoReturn:
        table, delay = None, _QUIET_SECONDS[0]
        on_wait = partial(self._check_wait, channel.timeout)
        while True:
            self._news.clear()
            last, table = table, channel.exchange(list(map(int, self._own)), on_wait)
            self._note(np.array(table))
            if closing := [rank for rank, row in enumerate(table) if _Report(*row).closing]:
                raise closed_by(self._group.members[closing[0]])
            delay = min(2 * delay, _QUIET_SECONDS[1]) if table == last else _QUIET_SECONDS[0]
            if table != last:
                self._tell()
            # A rank that is at work on this epoch may take as long as its data does.
            self._check_wait(math.inf if self._seen.all() else channel.timeout, self._behind)
            self._news.wait(delay)

    def _check_wait(self, timeout: float, missing: Missing) -> None:
        since = self.consumer.waiting_since
        if since is None or not self._needs_others():
            self._wait = None
            return
        if self._wait is None or self._wait[0] != since:
            self._wait = since, Wait("to reach its step", _ADVICE)
        self._wait[1].check(missing, timeout)

    def _needs_others(self) -> bool:
        with self._lock:
            own = self._own
            return bool(own.ended) or (not self._fills and own.reach > self._standing().least)

    def _behind(self) -> list[int]:
        """The ranks that have not come to this epoch, or else those that have read least of it."""
        with self._lock:
            tally = self._tallies.get(self._own[:2])
            behind = ~self._seen
            if tally is not None and not behind.any():
                reading = self._counted() & ~tally.ended
                behind = reading & (tally.reach == tally.reach[reading].min(initial=MAX_LENGTH))
        return [self._group.members[rank] for rank in np.flatnonzero(behind)]

    def _note(self, table: Array) -> None:
        said: Any = _Report(*table.T)
        with self._lock:
            for epoch in set(map(tuple, table[:, :2].tolist())):
                here = (table[:, :2] == epoch).all(axis=1)
                tally = self._tallies.pop(epoch, None) or _Tally(len(table))
                self._tallies[epoch] = tally
                np.maximum(tally.reach, said.reach, out=tally.reach, where=here)
                tally.ended |= here & (said.ended > 0)
            present = (table[:, :2] == self._own[:2]).all(axis=1) & (said.reading > 0)
            self._seen |= present
            left_at = np.minimum(self._left_at, time.monotonic())
            self._left_at = np.where(self._seen & ~present, left_at, np.inf)
            for epoch in list(self._tallies)[:-_EPOCHS_KEPT]:
                del self._tallies[epoch]

    def _tell(self) -> None:
        if (wake := self._wake) is not None:
            wake()
