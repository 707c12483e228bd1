"""Keys, draws and orders."""
