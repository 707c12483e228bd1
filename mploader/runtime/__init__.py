"""Runs a plan on workers: cuts it into splits, and restores the order."""
