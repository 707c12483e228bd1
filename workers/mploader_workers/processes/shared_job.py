"""The pickled job, in memory that all workers share."""

import os
from typing import Any

import numpy as np

from mploader_workers.protocol import Job
from mploader_workers.serialization.job import PickledJob, unpickle_job
from mploader_workers.transport.memory import Mapping, aligned


class SharedJob:
    """A pickled job in shared memory. Workers map it privately, so a write costs them one page."""

    def __init__(self, pickled: PickledJob) -> None:
        self.sizes = [len(buffer) for buffer in pickled.buffers]
        mapping, self.fd = Mapping.create(sum(map(aligned, self.sizes)))
        for target, buffer in zip(_cut(mapping, self.sizes), pickled.buffers, strict=True):
            target[:] = np.frombuffer(buffer, np.uint8)

    def close(self) -> None:
        os.close(self.fd)


def load_shared_job(fd: int, sizes: list[int]) -> tuple[Job, frozenset[str]]:
    mapping = Mapping(fd, sum(map(aligned, sizes)), private=True)
    os.close(fd)
    return unpickle_job(_cut(mapping, sizes))


def _cut(mapping: Mapping, sizes: list[int]) -> list[Any]:
    memory, buffers, start = mapping.bytes(), [], 0
    for size in sizes:
        buffers.append(memory[start : start + size])
        start += aligned(size)
    return buffers
