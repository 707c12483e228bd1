"""Saved states: their format, what they are checked against, and resuming from them."""
