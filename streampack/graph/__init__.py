"""Passes over ONNX graphs. Graphs of other formats are translated to ONNX's ops first."""
