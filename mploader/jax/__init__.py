"""`Loader(output="jax")`."""
