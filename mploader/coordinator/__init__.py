"""Runs a pipeline on workers: plans it, cuts it into splits, and restores the order."""
