"""Passes over a model's tensors. They choose tensors and recipes, and write nothing."""
