"""Tar archives, as WebDataset lays them out."""
