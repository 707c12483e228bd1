"""Whose fault it was: failures, the origins of elements, and what a dead worker was doing."""
