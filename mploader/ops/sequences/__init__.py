"""Ops that put sequences of unequal length together: packing, buckets and batches by size."""
