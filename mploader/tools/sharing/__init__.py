"""What other processes of the same user can do with a loader: watch it, resize it, draw from it."""
