"""SavedModels: a graph with named signatures, and a checkpoint of its variables."""
