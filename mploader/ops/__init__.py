"""One file for each op, or for a few that share their logic."""
