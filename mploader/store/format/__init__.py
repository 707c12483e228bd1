"""What is in a store's folder and files."""
