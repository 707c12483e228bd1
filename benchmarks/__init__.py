"""mploader beside other loaders, on the same work. `scripts/bench` runs it."""
