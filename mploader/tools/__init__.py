"""Looking into a running loader, and sharing it with other processes."""
