"""The job llm in the loaders that also filter, tokenise, pack and resume. One module for each.

A module's `build(files, tokenize, shuffled, **options)` returns a `Stream`. If the loader needs an
index or a conversion, the module also has `prepare(files, folder)`.
"""

import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.runs import run_module
from benchmarks.workloads import DATA

QUIET = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
"""No version checks and no telemetry. Zephon has neither."""

PAD = 50257
"""Not one of GPT-2's tokens, so that padding can be told from text."""


class Stream(NamedTuple):
    start_epoch: Callable
    state: Callable
    restore: Callable
    """Given a state before the first epoch, makes that epoch go on from it."""


class Form(NamedTuple):
    module: str
    options: dict = {}  # noqa: RUF012

    def load(self):
        os.environ.update(QUIET)
        return importlib.import_module(f"benchmarks.rivals.{self.module}")

    def build(self, files, tokenize, shuffled, **options):
        return self.load().build(files, tokenize, shuffled, **self.options | options)


OURS = Form("ours")
RIVALS = {
    "Zephon, inline": Form("with_zephon"),
    "Zephon, a pipeline in each worker": Form("with_zephon", {"in_processes": True}),
    "LitData, inline": Form("with_litdata", {"runner": "inline"}),
    "LitData, a pipeline in each worker": Form("with_litdata"),
    "datasets, streaming": Form("with_datasets"),
    "datasets, streaming, shuffled by hand": Form("with_datasets", {"by_hand": True}),
}
PREPARATIONS = {"with_zephon": "An index", "with_litdata": "A conversion"}


def prepared(module, files):
    """The folder that holds what the module's `prepare` made of these files."""
    return DATA / f"{files[0].parent.name}-{module}"


def prepare(module, files):
    """Has it made, unless it is there. Returns the seconds that this took, if it ran."""
    from benchmarks.jobs.job import folder_of  # The jobs import this module.

    took = []

    def write(folder):
        took.append(run_module("benchmarks.rivals.prepare", module, *map(str, [folder, *files])))

    folder_of(prepared(module, files).name, write)
    return took[0]["seconds"] if took else None
