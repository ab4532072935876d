"""Writes the demo's model: a stack of MatMul, Add and Relu layers with seeded weights."""

import argparse

import numpy as np
import onnx
from onnx import helper, numpy_helper

LAYERS, WIDTH = 48, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--retrain", type=int, metavar="LAYER", help="give this layer other weights")
    arguments = parser.parse_args()

    nodes, weights = [], []
    for layer in range(LAYERS):
        random = np.random.default_rng(layer)
        weight = random.standard_normal((WIDTH, WIDTH), np.float32) / 12
        if layer == arguments.retrain:
            weight *= 0.9
        name = f"layer{layer}"
        weights += [
            numpy_helper.from_array(weight, f"{name}.weight"),
            numpy_helper.from_array(random.standard_normal(WIDTH, np.float32) / 100, f"{name}.bias"),
        ]
        nodes += [
            helper.make_node("MatMul", [f"x{layer}", f"{name}.weight"], [f"{name}.product"]),
            helper.make_node("Add", [f"{name}.product", f"{name}.bias"], [f"{name}.sum"]),
            helper.make_node("Relu", [f"{name}.sum"], [f"x{layer + 1}"]),
        ]
    ends = [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, WIDTH]) for n in (0, LAYERS)]
    graph = helper.make_graph(nodes, "mlp", ends[:1], ends[1:], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), arguments.path
    )


if __name__ == "__main__":
    main()
