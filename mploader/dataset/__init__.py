"""`Dataset`. Each method checks its arguments and builds a node."""
