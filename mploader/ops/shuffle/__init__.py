"""The three shuffles."""
