"""The hashes, constants and rules that stored orders depend on. They never change."""
