"""Images: decoding, crops and folders."""
