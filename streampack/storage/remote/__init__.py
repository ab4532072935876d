"""Files that are elsewhere, and are read by ranges of bytes."""
