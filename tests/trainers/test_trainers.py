"""Lightning, Accelerate and Hugging Face's Trainer, each resumed from every step."""

from functools import partial
from pathlib import Path

import pytest

from support import python
from support.ranks import torchrun
from support.scenarios import Scenario, cases


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "ACCELERATE_USE_CPU"):
        monkeypatch.setenv(name, "1")


def scenario_of(trainer, ranks, checks):
    run = python if ranks == 1 else partial(torchrun, ranks)
    path = Path(__file__).with_name(f"{trainer}_scenario.py")
    return Scenario(
        f"{trainer}-{ranks}", partial(run, path, check=False, timeout=300), checks, ranks
    )


LIGHTNING_LOADERS = ["drop-in", "drop-in, no length", "indexed", "lanes"]
LIGHTNING_ON_RANKS = [f"{loader}, validated" for loader in LIGHTNING_LOADERS]
LIGHTNING_ALONE = [
    "drop-in, kept validation workers",
    "indexed, reloaded every 1",
    "indexed, reloaded every 2",
    "lanes, reloaded every 1",
    *(
        f"{loader}, {way}"
        for loader in LIGHTNING_LOADERS
        for way in ["validated", "by epochs", "by steps", "validated inside epochs"]
    ),
]
HUGGING_FACE = [
    "a loader without a rank",
    "Accelerate, drop-in",
    "Accelerate, streaming",
    "Accelerate, iterable",
    "Accelerate, lanes",
    "Trainer, map-style",
    "Trainer, torch, grouped",
    "Trainer, streaming",
    "Trainer, streaming, shuffled",
    "Trainer, pipeline",
    "Trainer, pipeline, grouped",
    "Trainer, lanes",
]


@pytest.mark.timeout(330)
@cases(
    scenario_of("lightning", 1, LIGHTNING_ALONE),
    scenario_of("lightning", 2, LIGHTNING_ON_RANKS),
    scenario_of("hf", 2, HUGGING_FACE),
)
def test_a_resume_gives_the_batches_of_the_unbroken_run(scenario, name, shared_folder):
    scenario.verify(name, shared_folder)


def test_a_lightning_job_that_does_not_use_us_gets_no_callback_and_no_import():
    source = """if True:
        import sys, pytorch_lightning
        names = lambda: [type(each).__name__ for each in pytorch_lightning.Trainer(logger=False).callbacks]
        print("ExactResume" in names(), "mploader" in sys.modules)
        import mploader
        print("ExactResume" in names())
    """
    assert python("-c", source).stdout.split() == ["False", "False", "True"]
