"""The ops, alone and chained."""
