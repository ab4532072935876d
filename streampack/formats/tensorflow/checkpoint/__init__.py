"""Checkpoints, which TensorFlow calls tensor bundles: an index, and data files of plain tensors."""
