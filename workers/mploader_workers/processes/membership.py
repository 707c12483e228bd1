"""Making a worker a child process in the eyes of `multiprocessing`, as torch's workers are.

That package has no public way to adopt a process that it did not start, so its private names are
used here, as its own `popen_fork` and `popen_spawn_posix` use them.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing import util
from typing import Any, NamedTuple

_GRACE_SECONDS = 2.0


def grace_seconds() -> float:
    """How long workers get to end by themselves. One that is killed may hold a lock or a message."""
    return _GRACE_SECONDS if "multiprocessing.synchronize" in sys.modules else 0.0


def run_as_child(target: Callable[[], None], index: int, parent: int) -> None:
    """Runs the after-fork hooks, then `target`, then the hooks that flush queues at an exit."""

    def run() -> None:
        try:
            target()
        finally:
            util._exit_function()  # type: ignore[attr-defined]

    process: Any = multiprocessing.Process(target=run, name=f"mploader-{index + 1}", daemon=False)
    process._identity, process._parent_pid = (index + 1,), parent
    never_readable, _ = os.pipe()  # A worker does not outlive its parent.
    process._bootstrap(parent_sentinel=never_readable)


class Inheritance(NamedTuple):
    """What a spawned process gets from its parent, apart from the objects that it is sent."""

    authkey: bytes
    tracker: int | None
    """The pipe to the process that removes leaked semaphores and shared memory."""

    @classmethod
    def of_this_process(cls) -> "Inheritance":
        module = sys.modules.get("multiprocessing.resource_tracker")
        tracker = module._resource_tracker._fd if module else None
        return cls(bytes(multiprocessing.current_process().authkey), tracker)

    def adopt(self) -> None:
        multiprocessing.current_process().authkey = self.authkey
        if self.tracker is not None:
            from multiprocessing import resource_tracker

            resource_tracker._resource_tracker._fd = self.tracker  # type: ignore[attr-defined]
