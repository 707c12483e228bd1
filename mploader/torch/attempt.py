"""Our keys in a torch job's store, kept apart from those of the job's earlier attempts.

torchrun's store outlives a restart, and nothing tells the ranks which attempt they are in: each
node counts only the restarts that it has caused. So the store holds a chain of attempts for each
process group. A rank joins the last, unless it can tell that this is over, and then adds the next.
"""

from __future__ import annotations

import functools
import os
import sys
import time
import uuid
from typing import Any

import psutil
import torch.distributed as dist

from mploader.torch import internals


@functools.cache
def _start_of(pid: int) -> float:
    began: float = psutil.Process(pid).create_time()
    if sys.platform == "linux":  # There psutil counts from a boot time in whole seconds.
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return min(began, time.time())


def _new_name() -> str:
    return f"mploader/{time.time()}/{uuid.uuid4().hex}"


class Attempt:
    """The one that this rank of `group` is in. It waits for no rank."""

    def __init__(self, group: Any) -> None:
        self._client = store = internals.store_of(group)
        # A second client cannot learn torch's prefixes, so ours are unique without them.
        while isinstance(self._client, dist.PrefixStore):
            self._client = self._client.underlying_store
        self._name: str = store.compare_set("mploader", "", _new_name()).decode()
        while self._is_over(dist.get_rank(group)):
            self._name = self.store.compare_set("next", "", _new_name()).decode()

    @property
    def store(self) -> Any:
        return dist.PrefixStore(self._name, self._client)

    def _is_over(self, rank: int) -> bool:
        """Whether another process has been this rank in it, or it began before this process did.

        The clock is needed only if the attempt ended before this rank had joined it.
        """
        start = _start_of(os.getpid())
        process = f"{os.getpid()} {start}"
        return (
            self.store.compare_set(f"rank {rank}", "", process).decode() != process
            or float(self._name.split("/")[1]) < start
            or bool(self.store.check(["next"]))
        )

    def catch_up(self) -> bool:
        """Moves to the next attempt, if a rank that came later has added one."""
        if has_next := bool(self.store.check(["next"])):
            self._name = self.store.get("next").decode()
        return has_next

    def use_own_client(self) -> None:
        """For another thread. A TCP client serves one call at a time, and torch's calls wait in it.

        `Store.clone` would do the same, but torch 2.6 lacks it.
        """
        if isinstance(shared := self._client, dist.TCPStore):
            self._client = dist.TCPStore(
                shared.host, shared.port, timeout=shared.timeout, use_libuv=False
            )
