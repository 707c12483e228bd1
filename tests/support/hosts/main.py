"""Runs jobs on several hosts under faults, and checks their data. See docs/hosts.md."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster import Cluster, Failed, say
from scenarios import SCENARIOS


def parse():
    listed = "\n".join(f"  {name}: {each.__doc__}" for name, each in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        "scripts/soak-hosts",
        description=__doc__,
        epilog=f"scenarios:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", help="by default, all")
    parser.add_argument("--delay", type=float, default=0.003, help="seconds, each way")
    parser.add_argument("--loss", type=float, default=0.005, help="the share of frames dropped")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--corrupt", action="store_true", help="serve a wrong byte, and so fail")
    parser.add_argument("--logs", type=Path, help="a folder to keep every process's output in")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {min(unknown)}; choose from {', '.join(SCENARIOS)}")
    return arguments


def in_own_namespaces(arguments):
    """They have no names, so the kernel removes them and their processes, however the soak ends."""
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--mount", "--pid"]
    command += ["--mount-proc", "--fork", "--kill-child"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="soak-hosts-", ignore_cleanup_errors=True) as folder:
        try:
            return subprocess.call([*command, sys.executable, *sys.argv, f"--inside={folder}"])
        finally:
            if arguments.logs and Path(folder, "logs").exists():
                shutil.copytree(Path(folder, "logs"), arguments.logs, dirs_exist_ok=True)


def soak(arguments):
    if os.getpid() != 1:
        sys.exit("--inside is for the soak itself, once it is in namespaces of its own")
    cluster, failed = Cluster(arguments.inside, arguments.seed, arguments.corrupt), []
    switch = cluster.switch
    switch.delay, switch.loss = arguments.delay, arguments.loss
    for name in arguments.scenarios or SCENARIOS:
        say(f"== {name}: {SCENARIOS[name].__doc__}")
        cluster.reboot_nodes()
        try:
            SCENARIOS[name](cluster)
        except Failed as error:
            say(f"FAILED: {error}")
            failed.append(name)
    say(f"the switch forwarded {switch.forwarded:,} frames, and lost {switch.lost:,} at random")
    say(f"failed: {', '.join(failed)}" if failed else "passed")
    return bool(failed)


if __name__ == "__main__":
    given = parse()
    sys.exit(soak(given) if given.inside else in_own_namespaces(given))
