"""Passes over ONNX graphs, whose ops are the vocabulary that every translation goes through."""
