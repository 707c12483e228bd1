"""mploader with backend="ray", on a cluster of this one machine."""

import os

import ray

from benchmarks.loaders import ours


def start_ray(cpus):
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0", "run through scripts/offline"
    ray.init(num_cpus=cpus, include_dashboard=False, log_to_driver=False)


def build(work, variant):
    start_ray(work.workers)
    return ours.build(work, variant, backend="ray")
