"""The command line, statistics, sharing and the docs."""
