"""Content keys, and the cache on disk that goes by them."""
