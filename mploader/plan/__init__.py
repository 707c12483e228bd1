"""Passes from nodes to nodes: what runs in workers, and what each lane and rank reads."""
