"""The hosts with their servers and data, and the jobs that run on them."""

import json
import os
import secrets
import shutil
import sys
import time
from pathlib import Path

import corpus
import servers
from network import HOME, NAMES, Host, Switch

HERE = Path(__file__).parent
LONGEST_WAIT_SECONDS = 400
_BEGAN = time.monotonic()


class Failed(Exception):
    pass


def say(text):
    print(f"{time.monotonic() - _BEGAN:6.1f} s  {text}", flush=True)


def expect(condition, text):
    if not condition:
        raise Failed(text)


class Job:
    """Processes on several hosts. Each rank notes its steps in a file in the folder `notes`."""

    def __init__(self, processes, notes=None):
        self.processes, self._notes = processes, notes

    def steps(self):
        """For each step that all ranks have taken, their notes."""
        paths = [self._notes / f"{rank}.jsonl" for rank in range(len(self.processes))]
        lines = [path.read_text().split("\n")[:-1] if path.exists() else [] for path in paths]
        return [list(map(json.loads, step)) for step in zip(*lines, strict=False)]

    def _failure(self, text):
        logs = [(each.log, each.log.read_text(errors="replace")) for each in self.processes]
        return Failed(text + "".join(f"\n--- {path.name}\n{log[-3000:]}" for path, log in logs))

    def wait(self, what, condition, seconds=LONGEST_WAIT_SECONDS):
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.has_ended() or any(each.poll() for each in self.processes)
            if condition():
                return
            if has_ended:
                raise self._failure(f"the job ended before {what}")
            if time.monotonic() > deadline:
                raise self._failure(f"{seconds} s went by before {what}")
            time.sleep(0.1)

    def advance(self, steps):
        goal = len(self.steps()) + steps
        self.wait(f"step {goal}", lambda: len(self.steps()) >= goal)

    def has_ended(self):
        return all(each.poll() is not None for each in self.processes)

    def finish(self):
        self.wait("it had finished", lambda: all(each.poll() == 0 for each in self.processes))


class Cluster:
    def __init__(self, folder, seed, corrupt):
        self.folder, self.files, self.served = folder, folder / "files", folder / "served"
        corpus.write(self.files, seed)
        shutil.copytree(self.files, self.served)
        if corrupt:
            path = min(self.served.glob("jsonl/*"))
            path.write_bytes(path.read_bytes().replace(b"00", b"01", 1))
        environment = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
        environment |= {"HOME": str(HOME), "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": "eth0", "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        environment |= {"RAY_health_check_failure_threshold": "3"}  # 40 s to find a host dead.
        environment |= servers.configure(folder)
        self.switch = Switch(seed)
        self.switch.start()
        self.s3, self.web, *self.nodes = (
            Host(name, self.switch, folder, environment) for name in NAMES
        )
        self.start_servers()
        self.reboot_nodes()
        self.run(self.nodes[0], "upload", self.served).finish()

    def start_servers(self):
        servers.start_s3(self.s3, self.folder)
        servers.start_web(self.web, self.folder)

    def reboot_nodes(self):
        for node in self.nodes:
            node.kill()
            node.boot()
        self.switch.heal()

    def new_folder(self, name):
        (path := self.folder / name).mkdir()
        return path

    def run(self, node, name, *arguments, prefix=(), notes=None):
        command = [*prefix, sys.executable, HERE / "programs.py", name, *arguments]
        return Job([node.start(name, *command)], notes)

    def torchrun(self, name, nodes, *arguments):
        notes = self.new_folder(name)
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(nodes)}"]
        launch.append(f"--master-addr={nodes[0].address}")
        processes = [
            node.start(name, *launch, f"--node-rank={rank}", HERE / "train.py", notes, *arguments)
            for rank, node in enumerate(nodes)
        ]
        return Job(processes, notes)

    def start_ray(self, node, *arguments):
        command = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", *arguments]
        command += [f"--node-ip-address={node.address}", "--object-store-memory=100000000"]
        Job([node.start("ray", *command, "--disable-usage-stats")]).finish()
