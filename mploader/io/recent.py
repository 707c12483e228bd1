"""What a process keeps of the files that it has used lately, however many datasets they are in."""

import resource
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Recent:
    """Drops the least recently used past `most`, and whatever belongs to an owner that has gone.

    It takes no lock: at worst, two threads make the same thing.
    """

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._entries: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def get(self, owner: object, key: Any, make: Callable[[], T]) -> T:
        name, entries = (id(owner), key), self._entries
        entry = entries.pop(name, None)
        if entry is None:
            for old in list(entries)[: max(0, len(entries) + 1 - self._most())]:
                entries.pop(old, None)
            entry = make(), weakref.ref(owner, lambda _: entries.pop(name, None))
        entries[name] = entry
        return entry[0]

    def drop(self, owner: object, key: Any) -> None:
        self._entries.pop((id(owner), key), None)


def _most_open() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 256 if soft == resource.RLIM_INFINITY else max(2, min(256, soft // 8))


descriptors = Recent(_most_open)
"""Things that hold a descriptor, and close it when they are collected."""

metadata = Recent(lambda: 32)
"""What was learned of a file: its header, and where its records start."""
