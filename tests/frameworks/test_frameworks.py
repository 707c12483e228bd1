"""Real training: the examples, Lightning, Accelerate and Hugging Face datasets."""

import os
import re

import pytest

from support import ROOT, eventually, python, script, start_python

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


@pytest.mark.parametrize("example", ["train_torch.py", "train_jax.py"])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(example, tmp_path):
    path = ROOT / "examples" / example
    unbroken = python(path, "--checkpoint", tmp_path / "a", env=OFFLINE).stdout.splitlines()
    assert float(unbroken[-2].split()[1]) > 0.85
    with start_python(path, "--workers=1", "--checkpoint", tmp_path / "b", env=OFFLINE) as run:
        for _ in range(100):
            assert run.stdout.readline()
        run.kill()
    resumed = python(
        path, "--workers=3", "--checkpoint", tmp_path / "b", env=OFFLINE
    ).stdout.splitlines()
    assert 2 < len(resumed) <= len(unbroken) - 100
    assert resumed == unbroken[-len(resumed) :]


LIGHTNING = """
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from mploader.torch import DataLoader

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.rand(3) + index / 40

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.steps = torch.nn.Linear(3, 1), 0

        def training_step(self, batch):
            self.steps += 1
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(workers, resume=None):
        torch.manual_seed(workers)
        savers = [
            ModelCheckpoint("steps", "{step}", every_n_train_steps=7, save_top_k=-1),
            ModelCheckpoint("epochs", "{epoch}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False,
            enable_model_summary=False, callbacks=savers,
        )
        model = Model()
        trainer.fit(model, DataLoader(Noisy(), 4, shuffle=True, num_workers=workers), ckpt_path=resume)
        return model.steps, model.layer.weight.tolist()

    steps, weights = fit(2)
    for resume in ["steps/step=14.ckpt", "epochs/epoch=0.ckpt"]:
        rest, again = fit(1, resume)
        print(steps, rest, again == weights)
"""


def test_lightning_fits_and_resumes(tmp_path):
    output = python(script(tmp_path, LIGHTNING), cwd=tmp_path, env=OFFLINE).stdout
    inside_an_epoch, between_epochs = output.splitlines()
    assert inside_an_epoch == "30 16 True"
    assert between_epochs.startswith("30 20")  # There, Lightning gives the loader no state.


HUGGING_FACE = """
    import accelerate, datasets
    from mploader import Dataset, Loader
    from mploader.torch import DataLoader

    rows = datasets.Dataset.from_dict({"n": range(10), "text": list("abcdefghij")})
    rows.save_to_disk("saved")
    for source in [rows, datasets.load_from_disk("saved")]:
        *_, last = Loader(Dataset.from_source(source).batch(4), 2)
        print(last["n"].tolist(), last["text"].tolist())
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(rows, 4, num_workers=2))
    print([batch["n"].tolist() for batch in prepared])
"""


def test_hugging_face_datasets_and_accelerate(tmp_path):
    output = python(script(tmp_path, HUGGING_FACE), cwd=tmp_path, env=OFFLINE).stdout
    assert output.splitlines() == ["[8, 9] ['i', 'j']"] * 2 + [
        "[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]"
    ]


def test_the_recommender_learns_from_partitioned_parquet(tmp_path):
    output = python(ROOT / "examples" / "train_recommender.py", "--workers", 2, cwd=tmp_path).stdout
    assert float(output.split()[-1]) > 0.8


def test_the_language_model_tokenises_once_and_changes_its_mixture_at_a_resume(tmp_path):
    command = [ROOT / "examples" / "train_language_model.py", "--folder", tmp_path, "--workers=1"]
    first = tmp_path / "code" / "part-000000.arrow"
    with start_python(*command, env=OFFLINE) as run:
        eventually(first.exists, 90)
        run.kill()
    assert not (first.parent / "manifest.json").exists()
    inode, lines = first.stat().st_ino, python(*command, env=OFFLINE).stdout.splitlines()
    later = python(*command, "--steps=150", "--prose=0.9", env=OFFLINE).stdout.splitlines()
    assert first.stat().st_ino == inode and len(later) == 1 and later[0].startswith("step 150")
    (_, share), (loss, new_share) = (
        map(float, re.findall(r"loss ([\d.]+), and (\d+)%", each)[0])
        for each in (lines[-1], later[0])
    )
    assert loss < 3 and share < 50 < new_share
