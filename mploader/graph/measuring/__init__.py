"""Watching ops as they run: their times, the sizes of their steps, and what each is working on."""
