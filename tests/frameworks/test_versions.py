"""A library that is too old stops the features that need it, and nothing else."""

import sys
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import scipy.sparse
import torch

from mploader import Dataset, Error, Loader
from mploader.torch import DataLoader

NUMBERS = Dataset.range(4)


def old_jax(monkeypatch, client):
    """As much of JAX 0.4.20 as says whether it is in a job, here as the second of two processes."""
    jax = SimpleNamespace(__version__="0.4.20", distributed=SimpleNamespace())
    jax.process_index, jax.process_count = lambda: 1, lambda: 2
    private = SimpleNamespace(global_state=SimpleNamespace(client=client))
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "jax._src.distributed", private)


@pytest.fixture
def unimported():
    """Our modules for JAX are imported anew, and do not keep the stand-in afterwards."""
    names = ["mploader.jax.group", "mploader.jax.output"]
    kept = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(kept)


def test_an_old_jax_matters_only_to_those_who_use_it(monkeypatch, unimported):
    old_jax(monkeypatch, client=None)
    assert list(Loader(NUMBERS, 0)) == [0, 1, 2, 3]
    sys.modules["jax"].enable_x64 = None
    with pytest.raises(Error, match=r"needs jax .* this is 0\.4\.20; run `pip install 'jax>="):
        Loader(NUMBERS, 0, output="jax")


def test_a_job_of_an_old_jax_is_still_noticed(monkeypatch, unimported):
    old_jax(monkeypatch, client=object())
    with pytest.raises(Error, match="not told its rank"):
        iter(Loader(NUMBERS, 0))
    with pytest.raises(Error, match=r"distributed.* needs jax"):
        Loader(NUMBERS, 0, distributed=True)
    assert list(Loader(NUMBERS, 0, rank=1, world_size=2)) == [1, 3]


def test_torch_is_judged_by_the_numbers_of_its_release(monkeypatch):
    for version in ["2.6.0a0+df5bbc09d1.nv24.12", "2.10.0+cu128", "3.0.0.dev20270101"]:
        monkeypatch.setattr(torch, "__version__", version)
        assert list(Loader(NUMBERS, 0, output="torch")) == list(DataLoader(range(4)))
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    assert list(Loader(NUMBERS, 0)) == [0, 1, 2, 3]
    for use in [lambda: Loader(NUMBERS, 0, output="torch"), lambda: iter(DataLoader(range(4)))]:
        with pytest.raises(Error, match=r"needs torch 2\.6 or newer"):
            use()


def test_an_old_scipy_is_not_taken_for_bad_elements(monkeypatch):
    monkeypatch.setattr(scipy, "__version__", "1.12.0")
    matrices = NUMBERS.map(lambda _: scipy.sparse.coo_array(np.eye(2)))
    assert len(list(matrices)) == 4
    for dataset in [matrices.batch(1), matrices.unbatch()]:
        with pytest.raises(Error, match="needs scipy"):
            list(dataset.ignore_errors())


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(int(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_an_old_lightning_trains_and_saves_for_a_newer_one_to_resume(monkeypatch, tmp_path):
    def fit(loader, epochs, path=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )
        trainer.fit(model := Model(), loader, ckpt_path=path)
        return model.seen, trainer.checkpoint_callback.best_model_path

    ours, theirs = lambda: Loader(NUMBERS.shuffle(), 0), torch.utils.data.DataLoader(range(4))
    with monkeypatch.context() as patch:
        patch.setattr(lightning, "__version__", "2.5.4")
        first, path = fit(ours(), 1)
        with pytest.raises(Error, match=r"resuming .* needs lightning 2\.5\.5"):
            fit(ours(), 2, path)
        patch.setattr(lightning, "__version__", "2.1.4")
        with pytest.raises(Error, match=r"saving .* needs lightning 2\.5\.5"):
            fit(ours(), 1)
        assert fit(theirs, 2, fit(theirs, 1)[1])[0] == [0, 1, 2, 3]
    assert first + fit(ours(), 2, path)[0] == fit(ours(), 2)[0]
