"""Sources whose data is in the process already."""
