"""Worker processes and the shared memory that they talk through. They run opaque cursors."""
