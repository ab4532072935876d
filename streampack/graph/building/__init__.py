"""Building an ONNX graph op by op, with shapes inferred, constants folded and transposes put off."""
