"""The file sources."""
