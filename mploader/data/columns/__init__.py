"""How a run of elements is held, and how it is stacked into batches and cut out of them."""
