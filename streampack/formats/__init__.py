"""One package for each format. Its `__init__` declares it, and imports none of its other code."""
