"""What video and audio have in common."""
