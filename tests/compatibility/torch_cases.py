"""What the recorded states of the drop-in and of prepared loaders share with their checkpoints."""

import contextlib
import random

import numpy as np
import torch
from torch.utils import data

import mploader.hf
from mploader import Dataset, Loader
from mploader.torch import DataLoader
from support.accelerators import accelerator

STEP = 3


def draws():
    return [random.getrandbits(16), int(np.random.randint(1 << 16)), int(torch.randint(999, ()))]


class Transformed(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


def start(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    return iter(loader)


def lists(batches):
    return [batch.tolist() for batch in batches]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(23))


PREPARED = {
    "indexed": lambda: Loader(Dataset.range(23).shuffle().batch(4), 0),
    "lanes": lambda: Loader(Dataset.range(25).filter(bool).shuffle(3).batch(4).lanes(2), 0),
    "map-style": lambda: DataLoader(range(23), 4, shuffle=True),
    "iterable": lambda: DataLoader(Stream(), 4),
}


@contextlib.contextmanager
def prepared(name, seed):
    with torch.random.fork_rng(devices=[]), accelerator() as own:
        torch.manual_seed(seed)
        yield mploader.hf.prepare(own, PREPARED[name]())
