"""Waits for other ranks, which say whom they are for."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from mploader.errors import Error

log = logging.getLogger("mploader")

FIRST_WARNING_SECONDS = 30.0
_MOST_NAMED = 8
_ANSWER_SECONDS = 5.0
"""A store that takes longer is probably frozen or cut off."""

T = TypeVar("T")

Missing = Callable[[], list[int]]
"""Finds the ranks that are waited for, by their numbers in the whole job. It may ask a store."""
OnWait = Callable[[Missing], None]
"""Is called about once a second, or more often, while a wait lasts. It raises to end that."""


class Wait:
    """`purpose` follows "waited for rank 1"."""

    def __init__(self, purpose: str, advice: str) -> None:
        self._purpose, self._advice = purpose, advice
        self._began, self._next_warning = time.monotonic(), FIRST_WARNING_SECONDS

    def check(self, missing: Missing, timeout: float = math.inf) -> None:
        """Warns each time that the wait has doubled, and raises after `timeout` seconds."""
        waited = time.monotonic() - self._began
        if waited < min(timeout, self._next_warning):
            return
        text = f"has waited {waited:.0f} s for {_named(_if_known(missing))} {self._purpose}"
        if waited >= timeout:
            raise Error(f"this rank {text}, which is the job's timeout. {self._advice}")
        self._next_warning = 2 * waited
        log.warning("This rank %s. %s", text, self._advice)


def in_a_thread(call: Callable[[], T], on_wait: OnWait) -> T:
    """For a call that may never return, as one to a store whose host is frozen or cut off."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name="mploader store", daemon=True)).start()
    thread.join(_ANSWER_SECONDS)
    while thread.is_alive():
        on_wait(list)
        thread.join(1)
    return outcome.result()


def briefly(call: Callable[[], T]) -> T:
    """For a call to a store that only serves to name ranks. Raises `TimeoutError` rather than wait."""

    def give_up(_: Missing) -> None:
        raise TimeoutError

    return in_a_thread(call, give_up)


def _if_known(missing: Missing) -> list[int]:
    with suppress(TimeoutError):
        return briefly(missing)
    return []


def for_collective(purpose: str) -> Wait:
    return Wait(purpose, "All ranks must do so, at the same step.")


def closed_by(rank: int | str) -> Error:
    return Error(f"rank {rank} has closed its loader before the end of the epoch")


def _named(ranks: list[int]) -> str:
    if not ranks:
        return "the other ranks"
    more = f" and {len(ranks) - _MOST_NAMED:,} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"
