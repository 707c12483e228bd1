"""Statistics of a running loader, and the profiles that are made from them."""
