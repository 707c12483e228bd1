"""What a resume reads again: checking it, and going on without it."""
