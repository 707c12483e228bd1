"""The ranks of a torch process group. Implements `Group`."""

import os
import threading
from typing import Any

import torch
import torch.distributed as dist

_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.2


def _key(name: str) -> str:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    return f"mploader/{attempt}/{name}"


class TorchGroup:
    def __init__(self, given: Any) -> None:
        if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this process is not in the process group given as distributed=")
        if hasattr(given, "get_group"):
            raise TypeError("distributed= takes a process group; pass mesh.get_group() instead")
        self._group = given if isinstance(given, dist.ProcessGroup) else dist.group.WORLD
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._store = self._group.get_group_store()

    def gather(self, text: str) -> list[str]:
        texts = [""] * self.size
        dist.all_gather_object(texts, text, group=self._group)
        return texts

    def first_said(self, name: str, text: str) -> str:
        try:
            return str(self._store.compare_set(_key(name), "", text).decode())
        except dist.DistError:  # The rank that held the store has finished, and took it along.
            return text

    def connect(self, name: str, cancelled: threading.Event) -> "_GlooChannel":
        """The new group is not registered with torch, so nothing else can use or destroy it."""
        store = dist.PrefixStore(_key(name), self._store)
        # Waiting inside the store would lock the training thread out of it, so we poll.
        if store.add("arrived", 1) == self.size:
            store.compare_set("outcome", "", "all")
        delay = _POLL_SECONDS
        while not store.check(["outcome"]):
            if cancelled.wait(delay):
                store.compare_set("outcome", "", "cancelled")
            delay = min(2 * delay, _LONGEST_POLL_SECONDS)
        if store.get("outcome") != b"all":
            raise ConnectionError("one closed its loader before all had started theirs")
        return _GlooChannel(dist.ProcessGroupGloo(store, self.rank, self.size), self.size)


class _GlooChannel:
    def __init__(self, group: Any, size: int) -> None:
        self._group, self._size = group, size

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        table = own.new_empty((self._size, len(numbers)))
        self._group.allgather([list(table)], [own]).wait()
        rows: list[list[int]] = table.tolist()
        return rows
