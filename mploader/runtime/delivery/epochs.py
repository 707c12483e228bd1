"""Which epoch a loader is in, and which comes next."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from mploader.graph import Position
from mploader.runtime.delivery.iterator import Delivery


class Moment(Enum):
    """What a state is to stand for. Trainers need the last two."""

    NOW = "after the latest element"
    BEFORE_LATEST = "before it, since it was taken ahead and has not been used"
    NEXT_EPOCH = "the start of the next epoch, even if nobody has asked for the end of this one"


class _Running(NamedTuple):
    epoch: int
    start: Position
    delivery: Delivery
    progress_at_start: int

    @property
    def is_unread(self) -> bool:
        return self.delivery.progress == self.progress_at_start


class Epochs:
    """Trainers call `set_epoch` both before and after `iter`, and a state must be right for both."""

    def __init__(self) -> None:
        self._next: tuple[int, Position] = 0, None
        self._running: _Running | None = None
        self._chosen_at: int | None = None
        """How far the running epoch had come when the next was chosen, if it was."""
        self._skipped_in: Delivery | None = None
        """That of the next epoch, if `skip` has opened it early."""

    def _has_read_on(self) -> bool:
        running = self._running
        return running is not None and self._chosen_at not in (None, running.delivery.progress)

    @property
    def next(self) -> tuple[int, Position]:
        """What the next `iter` runs."""
        if self._skipped_in is not None:
            return self._next[0], self._skipped_in.position()
        if self._running and self._running.epoch == self._next[0] and self._has_read_on():
            return self._next[0] + 1, None  # The choice named the epoch that was starting.
        return self._next

    def at(self, moment: Moment) -> tuple[int, Position]:
        """Where a resume should go on."""
        running = self._running
        if running is not None and moment is Moment.NEXT_EPOCH:
            return running.epoch + 1, None
        if running is not None and moment is Moment.BEFORE_LATEST:
            return running.epoch, running.delivery.position(before_latest=True)
        if running is None or self.open is None:
            return self.next
        return running.epoch, running.delivery.position()

    @property
    def open(self) -> Delivery | None:
        """That of the epoch under way, unless it has ended or another has been chosen since."""
        running = self._running
        if running is None or running.delivery.finished:
            return None
        moved_on = self._chosen_at is not None and self._next[0] != running.epoch
        return None if moved_on and not self._has_read_on() else running.delivery

    @property
    def has_started_early(self) -> bool:
        return self._skipped_in is not None

    @property
    def is_filler(self) -> bool:
        return self._running is not None and self._running.delivery.is_filler

    def start(self, deliver: Callable[[int, Position], Delivery]) -> Delivery:
        epoch, position = self.next
        delivery, self._skipped_in = self._skipped_in or deliver(epoch, position), None
        self._running = _Running(epoch, position, delivery, delivery.progress)
        self._next, self._chosen_at = (epoch + 1, None), None
        return delivery

    def start_early(self, deliver: Callable[[int, Position], Delivery]) -> Delivery:
        """The next epoch, for `skip`. The next `iter` goes on in it, since reopening may replay much."""
        epoch, position = self.next
        delivery = self.start(deliver)
        self.resume(epoch, position)
        self._skipped_in = delivery
        return delivery

    def choose(self, epoch: int) -> None:
        running = self._running
        if running is not None and running.epoch == epoch and running.is_unread:
            self._next = epoch, running.start
        elif epoch != self._next[0] or self._has_read_on():
            self._next, self._skipped_in = (epoch, None), None
        self._chosen_at = None if running is None else running.delivery.progress

    def resume(self, epoch: int, position: Position) -> None:
        self._next, self._running, self._chosen_at = (epoch, position), None, None
        self._skipped_in = None
