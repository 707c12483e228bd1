"""mploader as torchtitan's data loader."""

from mploader.torchtitan.dataloader import DataLoader

__all__ = ["DataLoader"]
