"""mploader.torch.DataLoader, on the very datasets that torch's own is given."""

from benchmarks.loaders import pytorch
from mploader.torch import DataLoader


def build(work, variant):
    return pytorch.build(work, variant, DataLoader)
