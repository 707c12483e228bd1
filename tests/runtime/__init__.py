"""Running a pipeline: workers, failures, checkpoints and ranks."""
