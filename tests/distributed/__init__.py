"""Ranks, with and without lanes."""
