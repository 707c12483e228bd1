"""`from_hub`: from a dataset's name to its files and the way to read them."""
