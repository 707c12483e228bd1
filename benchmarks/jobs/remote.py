"""latency: elements that each wait 30 ms. remote-shards: shards, from a server with 30 ms of latency."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.jobs import shards
from benchmarks.jobs.job import WORKERS, Job, epochs_of

COUNT, AT_ONCE, LATENCY, BATCH = 40_960, 256, 0.03, 64
SERVE = f"""
import sys
sys.path.insert(0, "tests/support")
from server import Server
print(Server(sys.argv[1], {LATENCY}).url, flush=True)
sys.stdin.read()
"""
servers = []


def fetch(index):
    time.sleep(LATENCY)
    return index


def our_threads():
    from mploader import Dataset

    return epochs_of(Dataset.range(COUNT).map(fetch, threads=AT_ONCE // WORKERS).batch(BATCH))


def with_thread_pool():
    threads = ThreadPoolExecutor(AT_ONCE)

    def epoch():
        results = threads.map(fetch, range(COUNT))
        return (np.fromiter(results, np.int64, BATCH) for _ in range(COUNT // BATCH))

    return epoch


def urls():
    """The server shares the cores with the loader, and counts towards its CPU time and memory."""
    paths = list(map(Path, shards.files()))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers.append(subprocess.Popen([sys.executable, "-c", SERVE, paths[0].parent], **pipes))
    root = servers[-1].stdout.readline().strip()
    return [f"{root}/{path.name}" for path in paths]


JOBS = [
    Job(
        "remote-shards",
        shards.files,
        {
            "mploader": lambda: shards.ours(urls()),
            "WebDataset": lambda: shards.with_webdataset(urls()),
        },
        shards.tally,
    ),
    Job(
        "latency",
        tuple,
        {"mploader": our_threads, "thread pool": with_thread_pool},
        lambda batch: (len(batch), int(batch.sum())),
        loops=("thread pool",),
    ),
]
