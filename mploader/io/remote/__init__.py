"""Files that are not local: retries, read-ahead and the disk cache. Formats see only a stream."""
