"""`from_tokens`."""
