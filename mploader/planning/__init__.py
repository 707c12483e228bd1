"""Passes over a pipeline. Each gives plain nodes, and none runs anything."""
