"""What a value is: its structure, its spec, the kinds of leaves, and how it is copied."""
