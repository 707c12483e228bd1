"""A replacement for `torch.utils.data.DataLoader`."""

from mploader.torch.dataloader import DataLoader

__all__ = ["DataLoader"]
