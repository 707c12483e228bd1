"""Stores: elements kept as Arrow IPC files, for `save`, `load` and `cache(filename)`."""
