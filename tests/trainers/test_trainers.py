"""Lightning, Accelerate and Hugging Face's Trainer, each resumed from every step."""

from functools import partial
from pathlib import Path

import pytest

from support import python
from support.ranks import torchrun


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "ACCELERATE_USE_CPU"):
        monkeypatch.setenv(name, "1")


@pytest.mark.timeout(330)
@pytest.mark.parametrize(
    ("scenario", "ranks", "checks"), [("lightning", 1, 20), ("lightning", 2, 4), ("hf", 2, 11)]
)
def test_a_resume_gives_the_batches_of_the_unbroken_run(scenario, ranks, checks, tmp_path):
    path = Path(__file__).with_name(f"{scenario}_scenario.py")
    run = python if ranks == 1 else partial(torchrun, ranks)
    output = run(path, cwd=tmp_path, timeout=300).stdout
    assert output.count("passed") == ranks * checks


def test_a_lightning_job_that_does_not_use_us_gets_no_callback_and_no_import():
    source = """if True:
        import sys, pytorch_lightning
        names = lambda: [type(each).__name__ for each in pytorch_lightning.Trainer(logger=False).callbacks]
        print("ExactResume" in names(), "mploader" in sys.modules)
        import mploader
        print("ExactResume" in names())
    """
    assert python("-c", source).stdout.split() == ["False", "False", "True"]
