"""How elements are held and moved."""
