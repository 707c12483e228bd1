"""Passes over a pipeline. Each gives plain nodes, with no scheduler in them."""
