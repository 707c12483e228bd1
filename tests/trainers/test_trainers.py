"""Lightning, Accelerate and Hugging Face's Trainer, each resumed from every step."""

import os
from pathlib import Path

import pytest

from support import python

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1"}
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.mark.timeout(330)
@pytest.mark.parametrize(
    ("scenario", "ranks", "checks"), [("lightning", 1, 16), ("lightning", 2, 4), ("hf", 2, 11)]
)
def test_a_resume_gives_the_batches_of_the_unbroken_run(scenario, ranks, checks, tmp_path):
    path = Path(__file__).with_name(f"{scenario}_scenario.py")
    output = python(*TORCHRUN * (ranks > 1), path, cwd=tmp_path, env=OFFLINE, timeout=300).stdout
    assert output.count("passed") == ranks * checks


def test_a_lightning_job_that_does_not_use_us_gets_no_callback_and_no_import():
    source = """if True:
        import sys, pytorch_lightning
        names = lambda: [type(each).__name__ for each in pytorch_lightning.Trainer(logger=False).callbacks]
        print("ExactResume" in names(), "mploader" in sys.modules)
        import mploader
        print("ExactResume" in names())
    """
    assert python("-c", source, env=OFFLINE).stdout.split() == ["False", "False", "True"]
