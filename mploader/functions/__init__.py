"""Calling the user's functions: timed, seeded, and with each failure put to its element."""
