"""Counting calls across processes."""

import json
import os
from pathlib import Path

from support.values import plain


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
