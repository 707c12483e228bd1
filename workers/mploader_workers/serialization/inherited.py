"""Pickling the objects of `multiprocessing` that only a new child process may be sent."""

import sys
from multiprocessing import context, reduction
from typing import Any, NamedTuple


class _Inherited(NamedTuple):
    fd: int

    def detach(self) -> int:
        return self.fd


class Spawning:
    """Stands in for the `Popen` that `multiprocessing` asks to pass descriptors on."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        """The child must inherit these, under the same numbers."""

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(fd)
        return fd

    def __enter__(self) -> None:
        context.set_spawning_popen(self)  # type: ignore[arg-type]

    def __exit__(self, *exc_info: object) -> None:
        context.set_spawning_popen(None)


def reduce_shared(value: Any) -> Any:
    """The reduction by which a pipe, a shared value or a shared tensor stays shared."""
    kind = type(value)
    locks = sys.modules.get("multiprocessing.synchronize")
    if locks is not None and issubclass(kind, locks.SemLock) and value._semlock.name is None:
        raise TypeError(
            f"this {kind.__name__} was made for forked processes; make it, or what holds it, from "
            'multiprocessing.get_context("spawn")'
        )
    reducer = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
    if reducer is None:
        return NotImplemented
    package = reducer.__module__.partition(".")[0]
    if package == "torch":
        # Every public method of a TypedStorage warns that it is deprecated.
        plain = getattr(value, "_untyped_storage", value)
        shared = hasattr(plain, "is_shared") and plain.device.type == "cpu" and plain.is_shared()
    elif reducer.__module__ == "multiprocessing.sharedctypes":
        shared = hasattr(value, "_wrapper")  # The type serves for ordinary values too.
    else:  # Not sockets, on which workers would talk over one another.
        shared = kind.__module__.partition(".")[0] == "multiprocessing"
    return reducer(value) if shared else NotImplemented
