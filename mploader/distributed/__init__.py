"""The ranks of a job: finding them, and agreeing with them."""
