"""Values without axes, as inputs, as outputs and between ops."""

import numpy as np
import pytest
import tensorflow as tf
from lowering_cases import check_frozen, check_onnx, with_inputs
from onnx import TensorProto, helper
from support import random

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]
node = helper.make_node
FEEDS = {"s": np.array(0.75, np.float32), "x": random(0, 2, 3, 4, 5), "v": random(1, 5)}
WEIGHTS = {
    "c": np.float32(1.5),
    "none": np.int64([]),
    "first": np.int64(0),
    "sizes": [2, 3],
    "front": [0],
    "pads": [0, 1, 0, 2, 1, 0, 0, 3],
}
TOTAL = node("ReduceSum", ["x"], ["t"], keepdims=0)
FOR_BOTH = {
    **{
        op: [node(op, ["s"], ["y"])]
        for op in ("Relu", "Exp", "Sqrt", "Neg", "HardSwish", "Tanh", "LeakyRelu")
    },
    **{
        f"{op} {' '.join(pair)}": [TOTAL, node(op, list(pair), ["y"])]
        for op in ("Sub", "Div", "Max")
        for pair in ("sc", "cs", "st", "sx", "xt", "tv")
    },
    "Pow": [node("Pow", ["c", "s"], ["y"])],
    "Sum": [TOTAL, node("Sum", ["s", "c", "t"], ["y"])],
    "PRelu": [node("Neg", ["s"], ["n"]), node("PRelu", ["n", "c"], ["y"])],
    "Clip": [node("Clip", ["x", "s", "c"], ["y"])],
    "Clip above": [node("Clip", ["x", "", "s"], ["y"])],
    "ReduceMean": [node("ReduceMean", ["s"], ["y"], keepdims=0)],
    "ReduceL2": [node("Neg", ["s"], ["n"]), node("ReduceL2", ["n"], ["y"])],
    "Expand": [node("Expand", ["s", "sizes"], ["y"])],
    "Reshape": [node("ReduceMax", ["x"], ["m"]), node("Reshape", ["m", "none"], ["y"])],
    "Concat": [node("Unsqueeze", ["s", "front"], ["u"]), node("Concat", ["v", "u"], ["y"], axis=0)],
    "Gather": [node("Gather", ["v", "first"], ["g"]), node("Mul", ["g", "c"], ["y"])],
    "MatMul": [node("MatMul", ["v", "v"], ["d"]), node("Add", ["d", "c"], ["y"])],
    "MatMul of a stack": [node("MatMul", ["x", "v"], ["y"])],
    "Pad": [node("Pad", ["x", "pads", "s"], ["y"])],
    "Identity": [node("Identity", ["s"], ["y"])],
}
FOR_BARRACUDA = {
    **{op: [node(op, ["s"], ["y"])] for op in ("Softsign", "Softplus", "Sign", "IsNaN", "IsInf")},
    **{
        f"Where {' '.join(pair)}": [node("Less", ["s", "c"], ["b"]), node("Where", ["b", *pair], ["y"])]
        for pair in ("sc", "cs", "cx", "vv")
    },
    "Where of a vector": [node("Less", ["v", "s"], ["b"]), node("Where", ["b", "s", "c"], ["y"])],
    "ArgMax": [node("ArgMax", ["v"], ["at"], keepdims=0), node("Gather", ["x", "at"], ["y"], axis=3)],
    "Cast": [TOTAL, node("Cast", ["t"], ["i"], to=TensorProto.INT64), node("Add", ["i", "first"], ["y"])],
}


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        ({"target": "mace"}, FOR_BOTH),
        ({"target": "barracuda"}, FOR_BOTH | FOR_BARRACUDA),
        ({"target": "barracuda", "dtype": "f16"}, FOR_BOTH | FOR_BARRACUDA),
    ],
)
def test_onnx_ops(tmp_path, options, graphs):
    for name, nodes in graphs.items():
        print(name)
        check_onnx(tmp_path, with_inputs(nodes, WEIGHTS, FEEDS), FEEDS, **options)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_loss_over_a_batch_of_any_size(tmp_path, dtype):
    def function(temperature, x):
        loss = tf.reduce_mean(tf.square(x / temperature))
        return loss * 2 + 1, tf.where(tf.reduce_any(x > 0), x * loss, x), tf.math.log1p(temperature)

    arrays, shapes = (FEEDS["s"], random(0, 3, 4)), ([], [None, 4])
    assert not check_frozen(tmp_path, function, *arrays, shapes=shapes, target="barracuda", dtype=dtype).notes
