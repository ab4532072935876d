"""Deltas: what one build lacks of another, as a file. docs/updates.md describes its format."""
