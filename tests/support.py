"""What many tests need: exact comparison, scripts in fresh processes, and counting calls."""

import dataclasses
import json
import os
import subprocess
import sys
import textwrap
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

from mploader import Loader

ROOT = Path(__file__).parent.parent


def exact(value):
    """Plain data that is equal only for the same structure, types, shapes and bytes."""
    kind = type(value).__name__
    if isinstance(value, (np.ndarray, np.generic)):
        content = exact(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, str(value.dtype), value.shape, content
    if isinstance(value, dict):
        return kind, [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [exact(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, exact(vars(value))
    if hasattr(value, "toarray"):
        return kind, exact(value.toarray())
    if kind == "Tensor":
        return kind, str(value.dtype), tuple(value.shape), value.tolist()
    return kind, repr(value)


def plain(value):
    """Nested lists of Python values, to compare with a model."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def read(dataset, workers, limit=None, **options):
    with Loader(dataset, workers, **options) as loader:
        return list(islice(loader, limit))


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def script(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def start_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **options)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Calls:
    """An identity function that records its calls, in whichever process they are made."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.write_text("")

    def __call__(self, value):
        with open(self.path, "a") as file:
            file.write(f"{os.getpid()} {json.dumps(plain(value))}\n")
        return value

    def _records(self):
        return [line.split(" ", 1) for line in self.path.read_text().splitlines()]

    @property
    def values(self):
        return [json.loads(value) for _, value in self._records()]

    @property
    def pids(self):
        return {int(pid) for pid, _ in self._records()}
