"""Exact resumes under Lightning. `mploader_lightning.py` adds the callback to each Trainer."""
