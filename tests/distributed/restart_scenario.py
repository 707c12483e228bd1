"""Attempts of a job of two ranks, over one store that outlives them, as torchrun's does."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset, Error, Loader
from mploader.distributed import waits
from mploader.torch import attempt
from support import eventually
from support.scenarios import check

store = dist.TCPStore("127.0.0.1", 0, is_master=True)


def run_attempt(*programs, restart_counts=(0, 0)):
    def rank_main(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restart_counts[rank])
        client = dist.TCPStore("127.0.0.1", store.port)
        dist.init_process_group("gloo", store=client, rank=rank, world_size=2)
        programs[rank](rank)
        dist.barrier()

    Path("turn").unlink(missing_ok=True)
    for key in store.list_keys():
        if "mploader" not in key:  # Gloo itself would call the addresses of the last attempt.
            store.delete_key(key)
    ranks = [
        multiprocessing.get_context("fork").Process(target=rank_main, args=[n]) for n in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(40)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def loader_of(seed):
    numbers = Dataset.range(40).shuffle().filter(lambda _: True).map(int)
    return Loader(numbers.lanes(2), 0, seed=seed, distributed=True)


def trains(seed, first=0, clock_lead=0):
    """Rank `first` reaches the store before the other."""

    def program(rank):
        start_of = attempt._start_of
        attempt._start_of = lambda pid: start_of(pid) + clock_lead * rank
        if rank != first:
            eventually(Path("turn").exists)
        with loader_of(seed) as loader:
            batches = iter(loader)
            Path("turn").touch()
            dist.all_gather_object(both := [None, None], list(batches))
            assert sorted(both[0] + both[1]) == list(range(40))

    return program


def gives_up(rank):
    with loader_of(5) as loader:
        iter(loader)


with check("the nodes count different restarts"):
    run_attempt(trains(1), trains(1), restart_counts=(0, 1))

with check("an attempt with other seeds, by a clock that is behind"):
    program = trains(2, first=1, clock_lead=-3600)
    run_attempt(program, program, restart_counts=(0, 1))

with check("an attempt after one that a rank never joined"):
    run_attempt(gives_up, lambda rank: None)
    run_attempt(trains(3, first=1), trains(3, first=1))

with check("seeds that differ are still found"):

    def differs(rank):
        eventually(Path("turn").exists)
        with pytest.raises(Error, match="another rank has seed=6"):
            iter(loader_of(7))

    run_attempt(lambda rank: (iter(loader_of(6)), Path("turn").touch()), differs)

with check("no wait outlasts the timeout when the store and a rank fall silent"):

    def falls_silent(rank):
        """To the others, a frozen process is like a host that is cut off: nothing is refused."""
        connected, unconnected = loader_of(8), loader_of(9)
        list(connected)
        dist.all_gather_object(pids := [None, None], os.getpid())
        if rank == 1:
            dist.barrier()  # Its loaders stay open.
            return
        started = [iter(connected), iter(unconnected)]
        waits._ANSWER_SECONDS = 0.1
        waits.time = SimpleNamespace(monotonic=lambda: 1000 * time.monotonic())
        for pid in (frozen := [os.getppid(), pids[1]]):
            os.kill(pid, signal.SIGSTOP)
        thaw = threading.Timer(30, lambda: [os.kill(pid, signal.SIGCONT) for pid in frozen])
        thaw.start()
        try:
            for batches in started:
                with pytest.raises(Error, match="to reach its step, which is the job's timeout"):
                    list(batches)
            with pytest.raises(Error, match="key-value store, which is the job's timeout"):
                iter(loader_of(10))
            assert thaw.is_alive()
        finally:
            thaw.cancel()
            thaw.function()
        dist.barrier()

    run_attempt(falls_silent, falls_silent)
