"""The ranks of a torch process group. Implements `Group`."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mploader.distributed.waits import OnWait, Wait, briefly, closed_by, for_collective, in_a_thread
from mploader.torch import internals
from mploader.torch.attempt import Attempt

_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.2
_STALL_SECONDS = 1.0

T = TypeVar("T")

_calls: Counter[tuple[str, tuple[int, ...]]] = Counter()


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


class TorchGroup:
    """Any use of the store may raise `DistError`: the rank that held it takes it along when it ends."""

    framework = "torch"

    def __init__(self, given: Any) -> None:
        if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not in the process group given as distributed=")
        if hasattr(given, "get_group"):
            raise TypeError("distributed= takes a process group; pass mesh.get_group() instead")
        self._group = given if isinstance(given, dist.ProcessGroup) else dist.group.WORLD
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self.members = tuple(dist.get_process_group_ranks(self._group))

    def gather(self, own: Any, purpose: str) -> list[Any]:
        every = [own] * self.size
        with collective(purpose, self._group):
            dist.all_gather_object(every, own, group=self._group)
        return every

    def first_said(self, name: str, text: str) -> str:
        def say() -> str:
            return str(Attempt(self._group).store.compare_set(name, "", text).decode())

        try:
            return _within_timeout(self._group, say)
        except dist.DistError:
            return text

    def channel(self, name: str) -> "_GlooChannel":
        return _GlooChannel(self._group, name)


def _timeout_of(group: Any) -> float:
    return float(internals.store_of(group).timeout.total_seconds() or math.inf)


def _within_timeout(group: Any, call: Callable[[], T]) -> T:
    """For the training thread. A store's own timeout covers waits for a key, but not for an answer."""
    advice = "The host that holds it, by default that of rank 0, is frozen or cannot be reached."
    wait = Wait("to answer through the job's key-value store", advice)
    return in_a_thread(call, partial(wait.check, timeout=_timeout_of(group)))


def _unsigned(store: Any, keys: list[str], members: list[int]) -> list[int]:
    """Those that have added their number to none of the keys."""
    signed = {int(rank) for key in keys if store.check([key]) for rank in store.get(key).split()}
    return [rank for rank in members if rank not in signed]


@contextmanager
def collective(purpose: str, group: Any = None) -> Iterator[None]:
    """Around a collective call, which ends at its group's timeout. Until then, it says who is missing."""
    done = threading.Event()
    if rank_and_size()[1] > 1:
        group = dist.group.WORLD if group is None else group
        members = dist.get_process_group_ranks(group)
        _calls[purpose, tuple(members)] += 1
        key = f"{purpose}/{_calls[purpose, tuple(members)]}"

        def sign() -> Attempt:
            (attempt := Attempt(group)).store.append(key, f"{dist.get_rank()} ")
            return attempt

        with suppress(dist.DistError, TimeoutError):
            attempt = briefly(sign)
            watch = partial(_watch, purpose, attempt, key, members, done)
            threading.Thread(target=watch, name="mploader waits", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(
    purpose: str, attempt: Attempt, key: str, members: list[int], done: threading.Event
) -> None:
    def missing() -> list[int]:
        attempt.use_own_client()
        return _unsigned(attempt.store, [key], members)

    wait = for_collective(purpose)
    with suppress(dist.DistError):
        while not done.wait(_STALL_SECONDS):
            wait.check(missing)


class _GlooChannel:
    """Its Gloo group is not registered with torch, so nothing else can use or destroy that."""

    def __init__(self, group: Any, name: str) -> None:
        self._name, self._members = name, dist.get_process_group_ranks(group)
        self._rank, self._round = dist.get_rank(group), 0
        self._gloo: Any = None
        self._attempt: Attempt | None = None
        self.timeout = _timeout_of(group)
        with suppress(dist.DistError):
            attempt = _within_timeout(group, partial(Attempt, group))
            _within_timeout(group, attempt.use_own_client)
            self._attempt = attempt

    @property
    def _store(self) -> Any:
        if self._attempt is None:
            raise ConnectionError("the job's store has gone")
        return dist.PrefixStore(self._name, self._attempt.store)

    def connect(self, on_wait: OnWait) -> None:
        # Gloo waits in silence. The second meeting shows that those who came early are still there.
        while not (self._meet("came", on_wait, 0) and self._meet("ready", on_wait, _STALL_SECONDS)):
            pass
        make = partial(dist.ProcessGroupGloo, self._store, self._rank, len(self._members))
        self._gloo = in_a_thread(make, on_wait)

    def _meet(self, key: str, on_wait: OnWait, quiet_seconds: float) -> bool:
        """Returns False if it has turned out that the others are in a later attempt."""
        store, delay, began = self._store, _POLL_SECONDS, time.monotonic()

        def count_after(adding: int) -> int | None:
            if adding:
                self._sign(key)
            count: int = store.add(f"{key}/count", adding)
            if self._attempt is None or self._attempt.catch_up():
                return None
            if store.check(["left"]):
                raise closed_by(store.get("left").decode().split()[0])
            return count

        count = in_a_thread(partial(count_after, 1), on_wait)
        while count is not None:
            if count == len(self._members):
                return True
            if time.monotonic() - began >= quiet_seconds:
                on_wait(partial(_unsigned, store, [key], self._members))
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_POLL_SECONDS)
            count = in_a_thread(partial(count_after, 0), on_wait)
        return False

    def _sign(self, key: str) -> None:
        self._store.append(key, f"{self._members[self._rank]} ")

    def exchange(self, numbers: list[int], on_wait: OnWait) -> list[list[int]]:
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        table = own.new_empty((len(self._members), len(numbers)))
        work = self._gloo.allgather([list(table)], [own])
        self._round += 1
        if not _ends_soon(work):
            # Those that are waiting as well may be a round ahead or behind.
            keys = [f"stalled/{self._round + offset}" for offset in (0, -1, 1)]
            with suppress(dist.DistError, TimeoutError):
                briefly(partial(self._sign, keys[0]))
            while not _ends_soon(work):
                on_wait(partial(_unsigned, self._store, keys, self._members))
        work.wait()
        rows: list[list[int]] = table.tolist()
        return rows

    def leave(self) -> None:
        if self._gloo is None:
            with suppress(dist.DistError, ConnectionError):
                self._sign("left")
        self._gloo = self._attempt = None


def _ends_soon(work: Any) -> bool:
    with suppress(RuntimeError):  # A timeout. If the work has failed, the next wait raises again.
        work.wait(timedelta(seconds=_STALL_SECONDS))
    return bool(work.is_completed())
