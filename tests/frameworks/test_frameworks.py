"""Real training: the examples, and Hugging Face datasets."""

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
