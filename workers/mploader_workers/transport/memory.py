"""Shared memory as NumPy arrays."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mploader_workers import system

Bytes = NDArray[np.uint8]
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Region:
    """A range of memory. Every array made from it keeps it alive, however it was sliced."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }

    def bytes(self) -> Bytes:
        return np.asarray(self)


class Mapping(Region):
    """Mapped for as long as anything refers to it."""

    _unmap = staticmethod(system.unmap_memory)
    _live: ClassVar[dict[int, weakref.ref[Mapping]]] = {}

    before_unmap: Callable[[], None] | None = None

    def __init__(self, fd: int, size: int, *, private: bool = False) -> None:
        super().__init__(system.map_memory(fd, size, private=private), size)
        self._live[self.address] = weakref.ref(self)

    @classmethod
    def containing(cls, address: int) -> Mapping | None:
        start = max((start for start in list(cls._live) if start <= address), default=0)
        mapping = cls._live.get(start, lambda: None)()
        return mapping if mapping is not None and address < start + mapping.size else None

    @classmethod
    def create(cls, size: int) -> tuple[Mapping, int]:
        """New memory, and a descriptor with which to share it. The caller closes that."""
        fd = system.anonymous_memory(size)
        try:
            return cls(fd, size), fd
        except OSError:
            os.close(fd)
            raise

    def __del__(self) -> None:
        if hasattr(self, "address"):
            del self._live[self.address]
            if self.before_unmap is not None:
                self.before_unmap()
            self._unmap(self.address, self.size)
