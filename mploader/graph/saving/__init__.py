"""What goes into a saved state, and the checks that it meets when it is loaded."""
