"""One module per public operation."""
