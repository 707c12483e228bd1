"""This process's connection to a Ray cluster, which the user may end at any time, from any thread."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
import ray._private.worker

from mploader_workers.protocol import ClusterGone

_GONE = "Ray was shut down while a loader was using it; close the loader first"

_TURN_SECONDS = 2.0
_POOLS_LOCK = threading.RLock()
# `ray.shutdown()` holds this lock. Releases from before August 2025 have none.
_SHUTDOWN_LOCK = getattr(ray._private.worker, "_connect_or_shutdown_lock", _POOLS_LOCK)


def connect() -> float:
    """Joins the user's cluster, without ever starting one, and returns its number of CPUs."""
    if not ray.is_initialized():
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
    return float(ray.cluster_resources().get("CPU", 0))


@contextmanager
def _any_connection() -> Iterator[object]:
    """Holds off `ray.shutdown()`, and gives the object that Ray makes anew for each connection."""
    # A garbage collection in a thread that has either lock may close a loader, and join that loader's
    # thread. So nobody waits for long. A pool that is stuck so holds off the shutdown for us too.
    with ExitStack() as locks:
        if _POOLS_LOCK.acquire(timeout=_TURN_SECONDS):
            locks.callback(_POOLS_LOCK.release)
            # Pools take turns, so whoever else has Ray's lock is ending the connection.
            if not _SHUTDOWN_LOCK.acquire(blocking=False):
                raise ClusterGone(_GONE)
            locks.callback(_SHUTDOWN_LOCK.release)
        if not ray.is_initialized():
            raise ClusterGone(_GONE)
        yield ray._private.worker.global_worker.node


class Connection:
    """The connection that is open when this is made. A later one knows nothing of its actors."""

    def __init__(self) -> None:
        with _any_connection() as self._identity:
            pass

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the connection open for some calls of Ray's, or raises `ClusterGone`.

        A call that overlaps a shutdown can hang or end the process. One that follows a shutdown
        connects again, or starts a new cluster.
        """
        with _any_connection() as identity:
            if identity is not self._identity:
                raise ClusterGone(_GONE)
            yield
