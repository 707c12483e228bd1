"""What a chunk costs the iterating process, which limits how many workers one loader can serve.

Run it as `scripts/bench --tables coordinator`.
"""

import argparse
import time
from statistics import median

import numpy as np

from mploader import Dataset, Loader

WORKERS = 4
CHUNKS = {1 << 16: 3000, 1 << 22: 400}
"""Bytes in a chunk, and how many to take."""


def cpu_per_chunk(backend, size, count):
    dataset = Dataset.range(count).map(lambda _: np.zeros(size, np.uint8))
    costs = []
    # A chunk is at most an eighth of a worker's part of the budget, so here it is one element.
    with Loader(dataset, WORKERS, memory=8 * WORKERS * size, backend=backend) as loader:
        for _ in range(4):
            began = time.process_time()
            chunks = sum(1 for _ in loader)
            costs.append((time.process_time() - began) / chunks)
    return median(costs[1:])  # The first epoch includes the start.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", choices=["local", "ray"])
    backend = parser.parse_args().backend
    if backend == "ray":
        from benchmarks.loaders.ours_on_ray import start_ray

        start_ray(WORKERS)
    for size, count in CHUNKS.items():
        print(f"{size:,} bytes: {cpu_per_chunk(backend, size, count) * 1000:.2f} ms of CPU a chunk")


main()
