"""Code shared by the lowerings from ONNX's ops to another runtime's. They keep images channels-last."""
