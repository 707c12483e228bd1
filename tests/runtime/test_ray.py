import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT
from support.scenarios import Scenario, cases

CHECKS = [
    "same_bytes_and_checkpoints",
    "lanes",
    "saving",
    "an_hdf5_array",
    "a_value_that_changes",
    "resizing_and_losing_a_node",
    "errors_and_timeouts",
    "too_few_cpus",
    "shutdown_and_init_again",
    "after_a_shutdown",
]


def offline(*command, **options):
    command, env = [ROOT / "scripts" / "offline", *command], os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, **options)


def start(cwd):
    return offline(sys.executable, Path(__file__).with_name("ray_scenario.py"), cwd=cwd)


@pytest.fixture(scope="module")
def network_namespace():
    if offline("true").returncode:
        pytest.skip("this user may not make a network namespace")


@pytest.mark.timeout(330)
@cases(Scenario("ray", start, CHECKS))
def test_on_a_cluster_of_two_nodes(scenario, name, shared_folder, network_namespace):
    scenario.verify(name, shared_folder)
