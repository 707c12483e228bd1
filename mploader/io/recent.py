"""What a process keeps of the files that it has used lately, however many datasets they are in."""

import resource
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


class Recent:
    """Drops the least recently used past `most`, and whatever belongs to an owner that has gone.

    `lru_cache` would keep its owners alive, and with them their open files. This takes no lock:
    at worst, two threads make the same thing.
    """

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._entries: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def get(self, owner: object, key: Any, make: Callable[[], T]) -> T:
        name, entries = (id(owner), key), self._entries
        entry = entries.pop(name, None)
        if entry is None:
            for old in list(islice(entries, max(0, len(entries) + 1 - self._most()))):
                entries.pop(old, None)
            entry = make(), weakref.ref(owner, lambda _: entries.pop(name, None))
        entries[name] = entry
        return entry[0]

    def has(self, owner: object, key: Any) -> bool:
        return (id(owner), key) in self._entries

    def drop(self, owner: object, key: Any) -> None:
        self._entries.pop((id(owner), key), None)


def most_open(limit: int) -> int:
    """How many descriptors one use may take, so that most are left for others."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if soft == resource.RLIM_INFINITY else min(limit, soft // 8)


descriptors = Recent(lambda: max(2, most_open(256)))
"""Things that hold a descriptor, and close it when they are collected."""

metadata = Recent(lambda: 32)
"""What was learned of a file: its header, and where its records start."""
