"""Run by test_ray.py, without a network: the Ray back end on a cluster of two nodes."""

import faulthandler
import logging
import os
import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import mploader
from mploader import Dataset, Loader
from mploader.runtime.pool import watchdog
from mploader_workers.pools.ray_actors import RayPool
from mploader_workers.pools.ray_connection import Connection
from mploader_workers.protocol import ClusterGone
from support import eventually, exact, through_json
from support.scenarios import check


def pipeline():
    shards = Dataset.range(8).shuffle().interleave(lambda n: range(n * 99, n * 99 + 99), 3)
    rows = (
        shards.filter(lambda x: x % 5).sleep(2000).random_map(lambda x, rng: rng.random(3000) + x)
    )
    return rows.batch(8).map(np.negative)


def same_bytes_and_checkpoints():
    with Loader(pipeline(), 2, backend="ray") as remote, Loader(pipeline(), 1) as local:
        got = list(remote)
        assert exact(got) == exact(SERIAL) and all(batch.flags.writeable for batch in got)
        for saver, resumer in [(remote, local), (local, remote)]:
            saver.set_epoch(0)
            assert len(list(islice(saver, 31))) == 31
            resumer.load_state_dict(through_json(saver.state_dict()))
            assert exact(list(resumer)) == exact(SERIAL[31:])
        stats = remote.stats()
        assert len(stats.workers) == 2 and all(worker.elements for worker in stats.workers)


def lanes():
    dataset = pipeline().lanes(4)
    share = {"rank": 1, "world_size": 2, "remainder": "keep"}
    expected = list(Loader(dataset, 0, **share))
    with Loader(dataset, 2, backend="ray", **share) as remote, Loader(dataset, 0, **share) as local:
        got = list(islice(remote, 7))
        local.load_state_dict(through_json(remote.state_dict()))
        assert exact(got + list(local)) == exact(expected)
        remote.set_epoch(0)
        assert exact(list(remote)) == exact(expected)


def saving():
    with tempfile.TemporaryDirectory() as folder:
        pipeline().save(f"{folder}/store", workers=1, backend="ray")
        with Loader(
            Dataset.load(f"{folder}/store").cache(f"{folder}/cache"), 1, backend="ray"
        ) as loader:
            assert exact(list(loader)) == exact(SERIAL) == exact(list(loader))


def an_hdf5_array():
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{folder}/rows.h5", "w") as file:
            file["x"] = np.arange(50)
        with h5py.File(f"{folder}/rows.h5") as file:
            rows = Dataset.from_source(file["x"]).shuffle()
        with Loader(rows, 1, backend="ray") as loader:
            assert list(loader) == list(Dataset.range(50).shuffle())


def a_value_that_changes():
    settings = {}
    with Loader(Dataset.range(2).map(lambda n: settings["size"]), 1, backend="ray") as loader:
        for size in (64, 128):
            settings["size"] = size
            assert list(loader) == [size, size]


def resizing_and_losing_a_node():
    with Loader(pipeline(), 1, backend="ray") as loader:
        batches = iter(loader)
        got = list(islice(batches, 5))
        loader.resize(4)
        assert len(loader.worker_pids) == 4
        got += islice(batches, 10)
        cluster.remove_node(second)
        got += batches
        assert exact(got) == exact(SERIAL)
        loader.resize(2)
        eventually(lambda: len(loader.worker_pids) == 2)


def errors_and_timeouts():
    def faulty(x):
        time.sleep(600 * (x == 3))
        return 1 // (int(x) - 1)

    with Loader(Dataset.range(9).map(faulty), 1, backend="ray", timeout=1) as loader:
        elements = iter(loader)
        next(elements)
        pytest.raises(ZeroDivisionError, next, elements)
        assert next(elements) == 1
        with pytest.raises(mploader.WorkerTimeout, match=r"(?s)source element 3.*in faulty"):
            next(elements)


def too_few_cpus():
    messages = []
    with (
        pytest.MonkeyPatch.context() as patch,
        Loader(Dataset.range(9).map(int), 3, backend="ray") as loader,
    ):
        note = [lambda record: messages.append(record.getMessage())]
        patch.setattr(logging.getLogger("mploader"), "filters", note)
        patch.setattr(watchdog, "NO_WORKERS_SECONDS", 1)
        assert len(loader.worker_pids) == 2 and list(loader) == list(range(9))
        assert "none of the Ray cluster's 2 is free" in messages[0]
        with pytest.raises(mploader.Error, match="no worker could start"):
            list(Loader(Dataset.range(9).map(int), 1, backend="ray"))


def shutdown_and_init_again():
    """The shutdown begins while the driver is about to call Ray, which would then connect again."""
    calling, look_for_room = threading.Event(), RayPool._without_room

    def slowly(pool):
        calling.set()
        time.sleep(0.5)
        ray.cluster_resources()
        return look_for_room(pool)

    with Loader(pipeline(), 1, backend="ray") as loader, pytest.MonkeyPatch.context() as patch:
        batches = iter(loader)
        next(batches)
        patch.setattr(RayPool, "_without_room", slowly)
        calling.wait()
        ray.shutdown()
        with pytest.raises(mploader.Error, match="Ray was shut down"):
            list(batches)
    assert not ray.is_initialized()

    ray.init(address=cluster.address)
    ended = Connection()
    ray.shutdown()
    ray.init(address=cluster.address)
    with pytest.raises(ClusterGone), ended.held():
        pass


def after_a_shutdown():
    with Loader(pipeline(), 1, backend="ray") as loader:
        batches = iter(loader)
        next(batches)
        ray.shutdown()
        for call in [lambda: list(batches), lambda: list(loader), lambda: loader.worker_pids]:
            with pytest.raises(mploader.Error, match="Ray was shut down"):
                call()
        loader.resize(2)
    assert not ray.is_initialized()


if __name__ == "__main__":
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0", (
        "run this through scripts/offline"
    )
    faulthandler.dump_traceback_later(280)  # Shows where a hang is, before the test gives up.
    SERIAL = list(pipeline())
    node = {"num_cpus": 2, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        ray.init(address=cluster.address)
        for function in [
            same_bytes_and_checkpoints,
            lanes,
            saving,
            an_hdf5_array,
            a_value_that_changes,
            resizing_and_losing_a_node,
            errors_and_timeouts,
            too_few_cpus,
            shutdown_and_init_again,
            after_a_shutdown,
        ]:
            with check(function.__name__):
                function()
    finally:
        ray.shutdown()
        cluster.shutdown()
