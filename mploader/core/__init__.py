"""Chunks, columns, keys, cursors and the base classes of ops. Nothing here knows of processes."""
