"""How a loader reaches remote files, and what that has cost."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from mploader import arguments
from mploader.io.remote.disk_cache import DiskCache

T = TypeVar("T")
DEFAULT_RETRIES = 8
REQUESTS_AT_ONCE = 32


@dataclass
class Traffic:
    bytes: int = 0
    """Those that have come over the network."""
    requests: int = 0
    retries: int = 0
    cache_hits: int = 0
    cache_bytes: int = 0


@dataclass(eq=False)
class Access:
    retries: int = DEFAULT_RETRIES
    cache_dir: str | None = None
    cache_size: int | None = None
    traffic: Traffic = field(default_factory=Traffic)
    parked: dict[Any, None] = field(default_factory=dict)
    """Downloads that no reader has at present, the oldest first."""

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    @classmethod
    def of(
        cls, retries: Any = DEFAULT_RETRIES, cache_dir: Any = None, cache_size: Any = None
    ) -> Access:
        """From a user's arguments, or else the environment."""
        name = "MPLOADER_CACHE_SIZE" if cache_size is None else "cache_size"
        folder = (
            os.environ.get("MPLOADER_CACHE_DIR") if cache_dir is None else os.fsdecode(cache_dir)
        )
        if cache_size is not None and not folder:
            raise ValueError("cache_size needs a cache_dir")
        size = os.environ.get(name) or None if cache_size is None else cache_size
        return cls(
            arguments.integer("retries", retries, least=0),
            os.path.abspath(os.path.expanduser(folder)) if folder else None,
            None if size is None else arguments.byte_count(name, size),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Access, (self.retries, self.cache_dir, self.cache_size)

    @cached_property
    def cache(self) -> DiskCache | None:
        return None if self.cache_dir is None else DiskCache(self.cache_dir, self.cache_size)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                setattr(self.traffic, name, getattr(self.traffic, name) + amount)

    def take_traffic(self) -> dict[str, int]:
        """What has been counted since the last call, for `count` in another process."""
        with self._lock:
            traffic, self.traffic = self.traffic, Traffic()
        return {name: amount for name, amount in vars(traffic).items() if amount}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def claim_thread(self) -> None:
        _current.set(self)

    def close(self) -> None:
        while self.parked:
            self.parked.popitem()[0].close()


_current: ContextVar[Access] = ContextVar("mploader access")


@lru_cache(1)
def _default(pid: int, folder: str | None, size: str | None) -> Access:
    return Access.of()


def current() -> Access:
    """That of the loader for which this thread works, if there is one."""
    names = ("MPLOADER_CACHE_DIR", "MPLOADER_CACHE_SIZE")
    return _current.get(None) or _default(os.getpid(), *map(os.environ.get, names))


def is_working_for_a_loader() -> bool:
    """Whether this thread runs a loader's functions, in a worker or in the consumer's process."""
    return _current.get(None) is not None


def side_by_side(fn: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """`map`, for calls that wait. After an error, those that have not begun are dropped."""
    calls = list(zip(*arguments, strict=True))
    if len(calls) <= 1:
        return [fn(*call) for call in calls]
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(REQUESTS_AT_ONCE, initializer=current().claim_thread)
    try:
        return [future.result() for future in [threads.submit(fn, *call) for call in calls]]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
