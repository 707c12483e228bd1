"""What the ranks of one job tell each other: who they are, when to stop, and their states."""
