"""Run by test_trainers.py, alone or under torchrun: resumes Lightning from each of its checkpoints."""

import logging
import os
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset, Loader
from mploader.torch import DataLoader
from support.scenarios import check

SIZE = int(os.environ.get("WORLD_SIZE", 1))
ROWS, WORKERS = 6 * SIZE, int(SIZE > 1)


def made(number):
    """The number, a random draw, and whether one of mploader's workers has made it."""
    stack, frame = [], sys._getframe()
    while frame := frame.f_back:
        stack.append(frame.f_code.co_filename)
    return torch.tensor(
        [number, torch.randint(999, ()), any("mploader_workers" in f for f in stack)]
    )


class Rows(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return made(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(
            [torch.tensor([n + 100 * int(os.environ.get("RANK", 0)), 0, WORKERS]) for n in range(6)]
        )


def ours(dataset):
    return Loader(dataset, WORKERS, distributed=SIZE > 1, start_method="fork")


def rows():
    return Dataset.range(ROWS).shuffle().map(made, seed_globals=True)


LOADERS = {
    "drop-in": lambda: DataLoader(Rows(), 2, shuffle=True, num_workers=WORKERS),
    "drop-in, no length": lambda: DataLoader(Stream(), 2, num_workers=WORKERS),
    "indexed": lambda: ours(rows().batch(2)),
    "lanes": lambda: ours(rows().filter(lambda _: True).shuffle(2).batch(2).lanes(2)),
}


class Model(lightning.LightningModule):
    def __init__(self, name, validates):
        super().__init__()
        self.weight, self.seen, self.name = torch.nn.Parameter(torch.ones(1)), [], name
        kept = {"num_workers": 1, "persistent_workers": True} if validates == "kept" else {}
        if validates:
            self.val_dataloader = lambda: data.DataLoader(range(2 * SIZE), **kept)

    def train_dataloader(self):
        return LOADERS[self.name]()

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, batch.tolist(), torch.rand(1).item() > 2))
        return (self.weight * batch).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.trainer.max_steps > 0:
            assert self.trainer.estimated_stepping_batches  # This sets the loaders up early.
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(name, validates, limits, savers=(), path=None):
    torch.manual_seed(7 if path is None else 8)
    model = Model(name, validates)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    where = {"accelerator": "cpu", "devices": SIZE, "enable_checkpointing": bool(savers)}
    trainer = lightning.Trainer(callbacks=list(savers), **limits, **where, **quiet)
    trainer.fit(model, ckpt_path=path)
    return model.seen


def check_resumes(name, validates, limits):
    folder = Path(f"{name} {validates} {limits}")
    moments = {"step": {"every_n_train_steps": 1}, "epoch": {"save_on_train_epoch_end": True}}
    if validates:
        moments["validation"] = {"save_on_train_epoch_end": False}
    savers = [
        type(moment, (ModelCheckpoint,), {})(folder / moment, "{step}", save_top_k=-1, **options)
        for moment, options in moments.items()
    ]
    whole = fit(name, validates, limits, savers)
    assert len(whole) >= 7 and all(row[2] == WORKERS for _, _, batch, _ in whole for row in batch)
    firsts = [str(batch) for _, index, batch, _ in whole if index == 0]
    assert "no length" in name or len(set(firsts)) == len(firsts)
    for path in sorted(folder.glob("*/*.ckpt")):
        if (step := int(path.stem.removeprefix("step="))) <= 6:
            rest = fit(name, validates, limits, path=path)
            assert rest == whole[step:], f"{path}:\n{rest}\n{whole[step:]}"


def runs():
    """The name of each check, and the arguments of `check_resumes`."""
    epochs, steps = {"max_epochs": 3}, {"max_steps": 8}
    if SIZE == 1:
        yield "drop-in, kept validation workers", "drop-in", "kept", epochs
        for every, name in [
            (1, "indexed"),
            (2, "indexed"),
            (1, "lanes"),
            (1, "drop-in"),
            (2, "drop-in"),
        ]:
            reloading = epochs | {"reload_dataloaders_every_n_epochs": every}
            yield f"{name}, reloaded every {every}", name, every == 2, reloading
    for name in LOADERS:
        yield f"{name}, validated", name, True, epochs
        if SIZE == 1:
            yield f"{name}, by epochs", name, False, epochs
            yield f"{name}, by steps", name, False, steps
            yield f"{name}, validated inside epochs", name, True, steps | {"val_check_interval": 2}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for title, *arguments in runs():
        with check(title):
            check_resumes(*arguments)
