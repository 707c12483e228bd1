"""What may differ between a saved state and the pipeline that loads it."""
