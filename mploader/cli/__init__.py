"""The `mploader` command."""
