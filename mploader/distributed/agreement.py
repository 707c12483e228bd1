"""How ranks with finite lanes agree on their last step, in a thread of their own.

In rounds, each rank tells all others which epoch it is in, and how far it has read ahead there. What
a rank has said of an epoch stays true, and all ranks hear every round, so all reach the same verdict.
A rank joins a round when it has news, and else after a short while, so that none waits on an idle one.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.types import Array
from mploader.distributed.group import Channel, Group
from mploader.plan.nodes.lane_steps import Standing

log = logging.getLogger("mploader")

_QUIET_SECONDS = 0.002, 0.05
"""The least and the most time for which a rank without news keeps the others waiting."""
_ABSENT_SECONDS = 3.0
"""After this, the others go on without a rank that has left their epoch."""
_CLOSING_SECONDS = 2.0
_SILENCE_SECONDS = 60.0
_EPOCHS_KEPT = 8

Epoch = tuple[int, int]
"""Its pass key, and where the ranks resumed it."""

_uses: Counter[str] = Counter()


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
    """Implements `Peers`. It connects at the first report, so loaders that need none cost nothing."""

    def __init__(self, group: Group, name: str) -> None:
        _uses[name] += 1  # All ranks make like loaders in the same order.
        self._group, self._name = group, f"{name}/{_uses[name]}"
        self._own = _Report()
        self._wake: Callable[[], None] | None = None
        self._tallies: dict[Epoch, _Tally] = {}
        self._seen = np.zeros(group.size, bool)
        """Which ranks have been in this one's epoch since it came there."""
        self._left_at = np.full(group.size, np.inf)
        self._trouble: str | None = None
        self._iteration = 0
        self._heard_at = time.monotonic()
        self._news, self._closed = threading.Event(), threading.Event()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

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
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._main, name="mploader ranks", daemon=True
                )
                self._thread.start()
            self._warn_if_alone()
            if (tally := self._tallies.get(epoch)) is None:
                return Standing(trouble=self._trouble)
            counted = self._left_at > time.monotonic() - _ABSENT_SECONDS
            counted[self._group.rank] = True
            return tally.standing(counted)._replace(trouble=self._trouble)

    def _enter(self) -> None:
        self._seen[:], self._left_at[:] = False, np.inf
        self._say(reading=True)

    def _say(self, **changes: int) -> None:
        if (own := self._own._replace(**changes)) != self._own:
            self._own, self._heard_at = own, time.monotonic()
            self._news.set()

    def _warn_if_alone(self) -> None:
        if not self._seen.all() and time.monotonic() > self._heard_at + _SILENCE_SECONDS:
            self._heard_at = math.inf
            log.warning(
                "This rank has waited %g s for the others to start the same epoch. With finite lanes, "
                "all ranks must iterate together, from the same epoch and state.",
                _SILENCE_SECONDS,
            )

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
        self._closed.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_CLOSING_SECONDS)

    def _main(self) -> None:
        try:
            trouble = self._run_rounds(self._group.connect(self._name, self._closed))
        except Exception as error:
            trouble = f"another rank has died or cannot be reached ({error})"
        self._trouble = f"the ranks cannot agree on their last step: {trouble}"
        self._tell()

    def _run_rounds(self, channel: Channel) -> str:
        table, delay = None, _QUIET_SECONDS[0]
        while True:
            self._news.clear()
            last, table = table, channel.exchange(list(map(int, self._own)))
            self._note(np.array(table))
            if closing := [rank for rank, row in enumerate(table) if _Report(*row).closing]:
                return f"rank {closing[0]} has closed its loader before the end of the epoch"
            delay = min(2 * delay, _QUIET_SECONDS[1]) if table == last else _QUIET_SECONDS[0]
            if table != last:
                self._tell()
            self._news.wait(delay)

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
