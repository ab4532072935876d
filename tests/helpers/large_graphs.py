"""Graphs of about a given number of ops, in the shapes that make a careless pass quadratic."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support import make_model, random, value

from streampack.formats.tensorflow.graphdef_pb2 import Graph

WIDTH = 32  # the narrowest square weight that --dtype converts
ROW = [1, WIDTH]


def _model(nodes, weights=(), shape=ROW, inputs=(), **fields):
    nodes[-1].output[0] = "y"
    return make_model(nodes, weights, [value("v0", ROW), *inputs], [value("y", shape)], **fields)


def _weight(seed):
    return random(seed, WIDTH, WIDTH) / WIDTH


def _constant(name, array):
    return make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def residual(ops):
    nodes, weights = [], {}
    for i in range(ops // 3):
        weights[f"w{i}"] = _weight(i)
        nodes += [
            make_node("MatMul", [f"v{i}", f"w{i}"], [f"m{i}"], f"layer{i}/MatMul"),
            make_node("LeakyRelu", [f"m{i}"], [f"r{i}"], f"layer{i}/LeakyRelu", alpha=0.1),
            make_node("Add", [f"r{i}", f"v{i}"], [f"v{i + 1}"], f"layer{i}/Add"),
        ]
    return _model(nodes, weights)


def repeated(ops):
    return _model([make_node("Tanh", [f"v{i}"], [f"v{i + 1}"]) for i in range(ops)])


def wide(ops):
    """One value and one weight have all the readers, and one Concat reads all the results."""
    nodes = [make_node("MatMul", ["v0", "w"], [f"m{i}"]) for i in range(ops)]
    nodes.append(make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=1))
    return _model(nodes, {"w": _weight(0)}, [1, WIDTH * ops])


def constants(ops):
    nodes = []
    for i in range(ops // 4):
        nodes += [
            _constant(f"w{i}", _weight(i)),
            make_node("MatMul", [f"v{i}", f"w{i}"], [f"m{i}"]),
            _constant(f"s{i}", np.array(ROW)),
            make_node("Reshape", [f"m{i}", f"s{i}"], [f"v{i + 1}"]),
        ]
    return _model(nodes)


def branches(ops):
    """As in exported graphs, all branches use the same names."""

    def branch(i, node, weights=()):
        return helper.make_graph([node], f"branch{i}", [], [value("result", ROW)], weights)

    nodes = [
        make_node(
            "If",
            ["condition"],
            [f"v{i + 1}"],
            then_branch=branch(
                i, make_node("MatMul", [f"v{i}", "w"], ["result"]), [numpy_helper.from_array(_weight(i), "w")]
            ),
            else_branch=branch(i, make_node("Relu", [f"v{i}"], ["result"])),
        )
        for i in range(ops // 3)
    ]
    return _model(nodes, inputs=[value("condition", [], TensorProto.BOOL)])


def frozen(ops):
    """A TensorFlow graph of residual layers."""
    graph = Graph()
    graph.versions.producer = 1000

    def add(name, op, *inputs):
        node = graph.node.add(name=name, op=op, input=inputs)
        node.attr["T" if inputs else "dtype"].type = 1
        return node

    def set_shape(shape, sizes):
        for size in sizes:
            shape.dim.add(size=size)

    set_shape(add("v0", "Placeholder").attr["shape"].shape, ROW)
    for i in range(ops // 4):
        tensor = add(f"w{i}", "Const").attr["value"].tensor
        tensor.dtype, tensor.tensor_content = 1, _weight(i).tobytes()
        set_shape(tensor.tensor_shape, (WIDTH, WIDTH))
        add(f"m{i}", "MatMul", f"v{i}", f"w{i}")
        add(f"r{i}", "Relu", f"m{i}")
        add(f"v{i + 1}", "AddV2", f"r{i}", f"v{i}")
    return graph


def many_results(ops):
    """One subgraph, each of whose weights is a result."""
    names = [f"w{i}" for i in range(ops // 2)]
    branch = helper.make_graph(
        [_constant(name, _weight(i)) for i, name in enumerate(names)], "branch", [], list(map(value, names))
    )
    results = [f"r{i}" for i in range(len(names))]
    nodes = [
        make_node("If", ["condition"], results, then_branch=branch, else_branch=branch),
        make_node("Sum", results, ["y"]),
    ]
    return _model(nodes, shape=None, inputs=[value("condition", [], TensorProto.BOOL)])


def resizes(ops):
    """In opset 10, which can only be raised after a look at each Resize's scales."""
    nodes = [make_node("Resize", [f"v{i}", f"s{i}"], [f"v{i + 1}"]) for i in range(ops)]
    nodes.append(make_node("MatMul", [f"v{ops}", "w"], ["y"]))
    scales = {f"s{i}": np.ones(2, np.float32) for i in range(ops)}
    return _model(nodes, {"w": _weight(0), **scales}, opset=10)


def reshapes(ops):
    """A chain of Reshapes that move nothing, and a reader for each link."""
    shapes = {"s0": np.array([1, 1, WIDTH]), "s1": np.array(ROW)}
    nodes = []
    for i in range(ops // 4):
        nodes += [
            make_node("Reshape", [f"v{i}", "s0"], [f"a{i}"]),
            make_node("Concat", [f"a{i}"], [f"b{i}"], axis=0),
            make_node("Reshape", [f"b{i}", "s1"], [f"c{i}"]),
            make_node("Concat", [f"c{i}"], [f"v{i + 1}"], axis=0),
        ]
    nodes.append(make_node("Concat", [f"v{i + 1}" for i in range(ops // 4)], ["y"], axis=1))
    return _model(nodes, shapes, [1, WIDTH * (ops // 4)])
