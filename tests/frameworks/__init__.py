"""PyTorch, JAX, and the trainers built on them."""
