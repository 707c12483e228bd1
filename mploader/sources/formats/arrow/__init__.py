"""`from_arrow`: Arrow's IPC files and streams, Feather, and the folders of `save_to_disk`."""
