"""Ranks that are late, gone or restarted, and the drop-in under `torch.distributed.checkpoint`."""

from pathlib import Path

import pytest

from support import python
from support.ranks import free_port, torchrun
from support.scenarios import Scenario, cases

HERE = Path(__file__).parent
WAITS = [
    "a rank that starts late is named",
    "a rank that is late for an epoch is named",
    "a rank with slow data is named",
    "a rank that does not gather is named",
    "a rank that closes its loader unread ends the wait",
    "a loader that needs no agreement may be one rank's alone",
    "all ranks skip together in finite lanes",
]
TORCH_ONLY = [
    "the wait for a rank that never comes ends",
    "a frozen rank is named",
    "new_group beside a loader that connects",
    "a loader on a subgroup, and then one on all ranks",
    "each rank's drop-in resumes from its own state",
    "a drop-in's checkpoint from another world size is refused",
    "all ranks may load rank 0's drop-in, and a rank's own is checked",
]
RESTARTS = [
    "the nodes count different restarts",
    "an attempt with other seeds, by a clock that is behind",
    "an attempt after one that a rank never joined",
    "seeds that differ are still found",
    "no wait outlasts the timeout when the store and a rank fall silent",
]


@pytest.fixture(autouse=True)
def local(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def on_ranks(framework, size, checks):
    def start(cwd):
        path = HERE / "ranks_scenario.py"
        return torchrun(size, path, framework, free_port(), cwd=cwd, check=False)

    return Scenario(f"{framework}-ranks", start, checks, size)


def restart(cwd):
    return python(HERE / "restart_scenario.py", cwd=cwd, check=False)


@cases(
    on_ranks("torch", 3, WAITS + TORCH_ONLY),
    on_ranks("jax", 2, WAITS),
    Scenario("restarts", restart, RESTARTS),
)
def test_a_real_job(scenario, name, shared_folder):
    scenario.verify(name, shared_folder)
