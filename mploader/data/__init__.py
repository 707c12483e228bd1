"""What one element is, and how a run of them is held."""
