"""The nodes that only planning makes."""
