"""Content keys: whether two pipelines would give the same values."""
