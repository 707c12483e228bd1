"""The tutorial's scripts and commands, run as a reader would run them."""

import re
import runpy
import shlex
from itertools import islice

import torch

from mploader import Loader
from support import ROOT, plain, python, script
from support.ranks import on_rank, torchrun

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SCRIPTS = re.findall(r"(?ms)^```py\n# (\S+)\n(.*?)^```", PAGE)
COMMANDS = re.findall(r"(?m)^\$ (.*)\n((?:[^$`].*\n)*)", PAGE)


def run(command):
    program, *words = shlex.split(command)
    if program == "torchrun":
        flag, size, *words = words
        assert flag == "--nproc-per-node"
        return torchrun(size, *words, check="--kill-at" not in words)
    return python(*{"python": [], "mploader": ["-m", "mploader"]}[program], *words)


def comparable(text):
    """A loss depends on the processor, and a table's spacing on the terminal."""
    return re.sub(r"loss [\d.]+", "loss", " ".join(text.split()))


def test_the_job_is_killed_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in SCRIPTS:
        script(tmp_path, source, name)
    results = []
    for command, shown in COMMANDS:
        results.append(result := run(command))
        for line in shown.replace("...", "").splitlines():
            assert comparable(line) in comparable(result.stdout), result.stdout + result.stderr

    killed, resumed = results[-2:]
    assert killed.returncode and "SIGKILL" in killed.stderr
    before, after = (re.findall(r"step \d+, loss \S+", job.stdout) for job in (killed, resumed))
    assert (len(before), len(after)) == (13, 6)
    assert before[10:] == after[:3]

    batches = runpy.run_path("pipeline.py")["batches"]
    state = torch.load("checkpoint.pt", weights_only=True)["loader"]
    unbroken = list(map(plain, islice(Loader(batches, workers=0), 20, 28)))
    for size in (1, 2, 4):
        for rank in range(size):
            steps, _ = on_rank(batches, rank, size, state=state, limit=8 // size)
            assert [batch for batch, _ in steps] == unbroken[rank::size]
