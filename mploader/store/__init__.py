"""Stores on disk, and the caches: `save`, `load` and `cache`."""
