"""Remote files: requests, faults and the cache."""
