"""Scripts that make many checks in one process, each of which is a pytest result of its own.

The script puts each check in `with check(name)`. Its test file lists the same names in a `Scenario`,
and is parametrized by `cases`. The script runs once, for whichever of those tests comes first.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

REPORTS = "SCENARIO_REPORTS"
"""The variable that tells a script where to report. Without it, the first failure ends the script."""
ENDING = "the script ends well"
"""The last test of each scenario: it exits with 0, and has made no check that is not listed."""
PATIENCE = 30
"""How many seconds a rank whose check failed waits for the other ranks to leave that check."""


def reports_in(folder, rank):
    """The traceback of each check that the rank has finished, which is empty if it passed."""
    path = Path(folder) / f"rank-{rank}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return dict(map(json.loads, lines))


def all_ranks_finish(folder, name):
    deadline, ranks = time.monotonic() + PATIENCE, range(int(os.environ.get("WORLD_SIZE", 1)))
    while not all(name in reports_in(folder, rank) for rank in ranks):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@contextlib.contextmanager
def check(name):
    """Reports how the block ends. After a failure, the script goes on to its next check."""
    folder, rank = os.environ.get(REPORTS), os.environ.get("RANK", 0)
    if folder is None:
        yield
        return
    assert name not in reports_in(folder, rank), f"two checks are named {name!r}"

    def report(failure):
        with open(f"{folder}/rank-{rank}.jsonl", "a") as file:
            file.write(json.dumps([name, failure]) + "\n")

    try:
        yield
    except (Exception, pytest.fail.Exception):
        report(traceback.format_exc())
        # A rank that waits in a collective of this check would take the next check's for its own.
        if not all_ranks_finish(folder, name):
            raise
    else:
        report("")


class Scenario(NamedTuple):
    name: str
    start: Callable
    """Runs the script, given `cwd`, and returns its `CompletedProcess` whatever the exit code."""
    checks: list
    ranks: int = 1

    def verify(self, name, shared_folder):
        """Fails unless the check of that name has passed on every rank."""
        __tracebackhide__ = True
        folder = shared_folder / f"scenario-{self.name}"
        code, output = self._run_once(folder)
        reports = [reports_in(folder, rank) for rank in range(self.ranks)]
        if name == ENDING:
            unlisted = set().union(*reports) - set(self.checks)
            faults = [f"The test file does not list {each!r}." for each in sorted(unlisted)]
            faults += [f"The exit code was {code}.\n{output}"] if code != 0 else []
        else:
            faults = [
                f"Rank {rank}: {own[name]}" for rank, own in enumerate(reports) if own.get(name)
            ]
            if not faults and not all(name in own for own in reports):
                faults = [f"This check never ran to its end. The exit code was {code}.\n{output}"]
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)

    def _run_once(self, folder):
        ending = folder / "ending.json"
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                (folder / "work").mkdir(parents=True)
                ending.write_text(json.dumps([None, "The test that ran the script was cut short."]))
                ending.write_text(json.dumps(self._run(folder)))
            return json.loads(ending.read_text())

    def _run(self, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(REPORTS, str(folder))
            try:
                result = self.start(cwd=folder / "work")
            except subprocess.TimeoutExpired as error:
                return None, f"{error}\n{(error.stderr or b'').decode(errors='replace')[-5000:]}"
        return result.returncode, result.stdout[-2000:] + result.stderr[-5000:]


def cases(*scenarios):
    """The mark that makes a test of `(scenario, name)` for each check."""
    return pytest.mark.parametrize(
        ("scenario", "name"),
        [
            pytest.param(scenario, name, id=f"{scenario.name}: {name}")
            for scenario in scenarios
            for name in [*scenario.checks, ENDING]
        ],
    )
