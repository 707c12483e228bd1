"""Turning jobs and their results into bytes, and back."""
