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
    "drop-in, reloaded every 1",
    "drop-in, reloaded every 2",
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
    "Accelerate, through torch.distributed.checkpoint",
    "Accelerate, with a rank at its end",
    "Trainer, map-style",
    "Trainer, torch, grouped",
    "Trainer, streaming",
    "Trainer, streaming, shuffled",
    "Trainer, pipeline",
    "Trainer, pipeline, grouped",
    "Trainer, lanes",
    "Trainer, packed rows",
]


@pytest.mark.timeout(330)
@cases(
    scenario_of("lightning", 1, LIGHTNING_ALONE),
    scenario_of("lightning", 2, LIGHTNING_ON_RANKS),
    scenario_of("hf", 2, HUGGING_FACE),
)
def test_a_resume_gives_the_batches_of_the_unbroken_run(scenario, name, shared_folder):
    scenario.verify(name, shared_folder)


def test_a_lightning_job_that_does_not_use_us_imports_nothing(tmp_path):
    source = """if True:
        import pickle, sys, pytorch_lightning
        from pytorch_lightning.demos.boring_classes import BoringModel
        trainer = pytorch_lightning.Trainer(max_steps=2, logger=False, accelerator="cpu")
        trainer.fit(BoringModel())
        (ours,) = [each for each in trainer.callbacks if type(each).__name__ == "ExactResume"]
        assert type(pickle.loads(pickle.dumps(ours))) is type(ours)
        assert "mploader" not in sys.modules
    """
    python("-c", source, cwd=tmp_path)
