"""The field numbers of ONNX's messages, for code that works on their bytes. It does not import onnx."""

# The fields that lead from each message towards tensors.
CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

# Of TensorProto.
EXTERNAL_DATA, DATA_LOCATION = 13, 14
