"""Resumes that start from less than usual: no state of ours, other data, or no import of mploader yet."""

import json
from pathlib import Path

import lightning
import pytest
import torch

from mploader import CheckpointError, Dataset, Loader
from mploader.torch import DataLoader
from support import edited_state, python, script
from support.states import lengthen_old_ranges


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, input_ids):
        self.seen.append(input_ids[:, 0].tolist())
        return {"loss": self.weight.sum()}


ROWS = [{"input_ids": [number]} for number in range(7)]
SHUFFLED = Dataset.from_source(ROWS).shuffle()


def trained(dataset, step=None, has_state=False, **options):
    """With `step`, it resumes from a checkpoint, which by default has lost our state."""
    import transformers

    import mploader.hf

    options = {"max_steps": 9, "save_steps": 1, "per_device_train_batch_size": 2} | options
    arguments = transformers.TrainingArguments(
        "run" if step is None else "resumed", use_cpu=True, dataloader_pin_memory=False, **options
    )
    if step is not None and not has_state:
        Path(f"run/checkpoint-{step}/mploader_state.json").unlink(missing_ok=True)
    trainer = mploader.hf.Trainer(Recorder(), arguments, train_dataset=dataset)
    trainer.train(step and f"run/checkpoint-{step}")
    return trainer.model.seen


@pytest.mark.filterwarnings("ignore:the checkpoint has no")
@pytest.mark.parametrize("dataset", [ROWS, SHUFFLED], ids=["map-style", "pipeline"])
def test_without_a_state_the_trainer_counts_its_way_through_a_dataset_with_a_length(dataset):
    whole = trained(dataset)
    for step in (4, 6):
        assert trained(dataset, step) == whole[step:]
    with pytest.raises(CheckpointError, match=r"mploader_state\.json.*batch size"):
        trained(dataset, 6, per_device_train_batch_size=3)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [(SHUFFLED.filter(bool), {}), (ROWS, {"train_sampling_strategy": "group_by_length"})],
    ids=["stream", "grouped"],
)
def test_without_a_state_the_trainer_refuses_an_order_that_it_cannot_repeat(dataset, options):
    trained(dataset, **options)
    for step in (4, 6):
        with pytest.raises(CheckpointError, match=r"mploader_state\.json.*ignore_data_skip=True"):
            trained(dataset, step, **options)
    assert len(trained(dataset, 6, ignore_data_skip=True, **options)) >= 3


@pytest.mark.parametrize("strategy", ["random", "group_by_length"])
def test_the_trainer_counts_steps_by_the_rules_of_its_checkpoint(strategy, monkeypatch):
    def rows(count):
        return Dataset.range(count).shuffle().map(lambda n: {"input_ids": [int(n)]})

    whole = trained(rows(9), train_sampling_strategy=strategy)
    path = Path("run/checkpoint-4/mploader_state.json")
    state = json.loads(path.read_text())
    old = edited_state(json.loads(state["ranks"])[0]["batches"], rules=2)
    path.write_text(json.dumps(state | {"format": 1, "ranks": [old]}))
    lengthen_old_ranges(monkeypatch, new=5, old=9)
    assert trained(rows(5), 4, has_state=True, train_sampling_strategy=strategy) == whole[4:]


class Growing(lightning.LightningModule):
    """Its data depends on `size`, a function of the epoch."""

    def __init__(self, make, size):
        super().__init__()
        self.weight, self.seen, self.make, self.size = (
            torch.nn.Parameter(torch.ones(1)),
            [],
            make,
            size,
        )

    def train_dataloader(self):
        return self.make(self.size(self.current_epoch))

    def training_step(self, batch):
        self.seen.append(int(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fitted(model, epochs, path=None, **options):
    torch.manual_seed(1 if path is None else 2)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet, **options)
    trainer.fit(model, ckpt_path=path)
    return model.seen, trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize(
    "make",
    [lambda n: Loader(Dataset.range(n).shuffle(), 0), lambda n: DataLoader(range(n), shuffle=True)],
    ids=["Loader", "drop-in"],
)
def test_lightning_goes_on_with_other_data_only_if_it_reloads_its_loaders(make):
    size, reloads = lambda epoch: 6 + epoch, {"reload_dataloaders_every_n_epochs": 1}
    whole, _ = fitted(Growing(make, size), 2, **reloads)
    first, path = fitted(Growing(make, size), 1, **reloads)
    with pytest.raises(CheckpointError, match="reload_dataloaders_every_n_epochs=1"):
        fitted(Growing(make, lambda _: 7), 2, path)
    assert first + fitted(Growing(make, size), 2, path, **reloads)[0] == whole


@pytest.mark.parametrize("reloads", [0, 1])
def test_lightning_counts_steps_by_the_rules_of_its_checkpoint(reloads, monkeypatch):
    def run(size, epochs, path=None):
        model = Growing(lambda n: Loader(Dataset.range(n).shuffle(), 0), lambda _: size)
        return fitted(model, epochs, path, reload_dataloaders_every_n_epochs=reloads)

    (whole, _), (first, path) = run(9, 3), run(9, 1)
    saved = torch.load(path)
    states = saved["mploader"]["ranks"][0][0]
    states[:] = [state and edited_state(state, rules=2) for state in states]
    torch.save(saved, path)
    lengthen_old_ranges(monkeypatch, new=5, old=9)
    assert first + run(5, 3, path)[0] == whole


LATE_IMPORT = """
    import json, os, sys
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def train_dataloader(self):
            from mploader import Dataset, Loader
            return Loader(Dataset.range(4).shuffle().filter(lambda _: True), 0)

        def training_step(self, batch):
            self.seen.append(int(batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for step in [None, 2, 4, 7]:
        if not os.fork():  # So that each run starts without mploader.
            assert "mploader" not in sys.modules
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                f"from {step}", "{step}", save_top_k=-1, every_n_train_steps=1
            )
            trainer = lightning.Trainer(
                max_epochs=3, accelerator="cpu", logger=False, callbacks=[saver],
                enable_progress_bar=False, enable_model_summary=False,
            )
            trainer.fit(model := Model(), ckpt_path=step and f"from None/step={step}.ckpt")
            print(json.dumps(model.seen), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def test_lightning_resumes_exactly_when_mploader_is_first_imported_for_its_loader(tmp_path):
    whole, *rests = map(json.loads, python(script(tmp_path, LATE_IMPORT)).stdout.splitlines())
    assert len(whole) == 12 and rests == [whole[2:], whole[4:], whole[7:]]
