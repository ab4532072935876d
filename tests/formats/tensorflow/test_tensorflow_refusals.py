"""A refusal names the op, the node and a reason in the user's terms, and never shows Python's own words."""

import re
from random import Random

import numpy as np
import pytest
import tensorflow as tf
from frozen import v1
from support import random
from tensorflow_cases import CASES, raw

import streampack
from streampack import ConversionError, SourceError, StreampackError
from streampack.formats.tensorflow.translation.call import TABLE

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]
X, IMAGE, ONE = random(0, 2, 3, 4), random(1, 1, 3, 4, 2), np.float32(1)
VALID = {"strides": [1, 1, 1, 1], "padding": "VALID"}
# TensorFlow rejects each of these when it runs, and most of their ONNX twins would give a number.
INVALID = [
    ("Sum", [X, [3]], {}, "rank 3, and so no axis 3"),
    ("ArgMax", [X[:, :0], 1], {}, "axis 1 is empty"),
    ("AddV2", [X, X[0, :, 0]], {}, r"do not fit .*: float32 \[2, 3, 4\], float32 \[3\]"),
    ("FloorDiv", [[1, 2], [1, 0]], {}, "divides an integer by zero"),
    ("FloorMod", [[1, 2], [1, 0]], {}, "divides an integer by zero"),
    ("Pow", [[1, 2], -1], {}, "negative power"),
    ("GatherV2", [X, [-1], 0], {}, "indexes is negative"),
    ("GatherNd", [X, [[0, 3]]], {}, "past the end"),
    ("Slice", [X, [0, 1, 0], [1, 3, 1]], {}, "outside its input"),
    ("StridedSlice", [X, [0], [1], [0]], {}, "strides is 0"),
    ("Split", [2, X], {"num_split": 3}, "does not split into 3"),
    ("Transpose", [X, [0, 0, 1]], {}, "no order"),
    ("ReverseV2", [X, [0, -3]], {}, "axis twice"),
    ("ExpandDims", [X, 4], {}, "no axis 4"),
    ("Pad", [X, [[0, 0], [-1, 0], [0, 0]]], {}, "negative"),
    ("MirrorPad", [X, [[2, 0], [0, 0], [0, 0]]], {"mode": "REFLECT"}, "more than an axis of 2"),
    ("BroadcastTo", [X, [1, 3, 4]], {}, "does not broadcast"),
    ("BroadcastArgs", [[2], [3]], {}, "do not broadcast"),
    ("Fill", [[-1], ONE], {}, "negative size"),
    ("Range", [5, 1, 1], {}, "steps of 1 do not lead from 5 to 1"),
    ("LinSpace", [ONE, ONE, 0], {}, "not positive"),
    ("OneHot", [[0], -1, ONE, ONE], {}, "depth of -1"),
    ("InvertPermutation", [[0, 0]], {}, "no permutation"),
    ("ResizeBicubic", [IMAGE, [0, 1]], {}, "not a positive height"),
    ("SpaceToDepth", [IMAGE], {"block_size": 2}, "blocks of 2"),
    ("Conv2D", [IMAGE, random(0, 5, 1, 2, 1)], VALID, "larger than its input"),
    ("Conv2DBackpropInput", [[1, 2, 4, 1], random(0, 1, 1, 1, 2), IMAGE], VALID, "does not have the sizes"),
    ("DataFormatVecPermute", [[1, 2, 3]], {}, "no entry for each axis"),
]
# ONNX has no twin for these.
IMPOSSIBLE = [
    ("Cast", [X], {"DstT": tf.bfloat16, "Truncate": True}, "cuts a float's digits off"),
    ("Conv2D", [np.int32(IMAGE), np.int32(random(0, 1, 1, 2, 1))], VALID, "Conv does not take int32"),
    ("ConjugateTranspose", [np.complex64(X), [0, 2, 1]], {}, "cannot conjugate"),
]
PYTHONS_WORDS = re.compile(r"Error|out of range|object|unpack|zip\(|NoneType|typestr|argument|operand|numpy")


def with_constants(function, arrays):
    """TensorFlow would check the constants as it adds the op, so they replace its placeholders afterwards."""
    with tf.Graph().as_default() as graph:
        result = function(*(v1.placeholder(array.dtype) for array in arrays))
        tf.identity(tf.nest.flatten(result)[0], name="y")
    saved = graph.as_graph_def()
    for node, array in zip(saved.node, arrays, strict=False):
        node.op = "Const"
        del node.attr["shape"]
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
    return saved


def as_arrays(inputs):
    return [np.array(given, "i4" if isinstance(given, list | int) else None) for given in inputs]


@pytest.mark.parametrize(("op", "inputs", "attributes", "reason"), INVALID + IMPOSSIBLE)
def test_the_op_its_node_and_the_reason_are_named(tmp_path, out, op, inputs, attributes, reason):
    graph = with_constants(raw(op, name="mine", **attributes), as_arrays(inputs))
    (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(ConversionError, match=rf"{op} at 'mine' \(.*{reason}"):
        streampack.build(tmp_path / "model.pb", out, target="onnx")


@pytest.mark.parametrize(("op", "inputs", "attributes", "reason"), INVALID)
def test_tensorflow_rejects_the_invalid_ones_too(op, inputs, attributes, reason):
    with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.AbortedError)):
        raw(op, **attributes)(*as_arrays(inputs))


def damage(node, choose):
    kind = choose.randrange(4)
    if node.op == "Const":
        array = np.full([choose.randrange(3) for _ in range(kind)], choose.choice([-9, 0, 1, 7]), "i4")
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
    elif kind == 0:
        node.input.pop()
    elif kind == 1 or not node.attr:
        node.op = choose.choice(sorted(TABLE))
    else:
        value = choose.choice([{"i": -9}, {"s": b"x"}, {"list": {"i": [1, 0]}}, {}])
        node.attr[choose.choice(sorted(node.attr))].CopyFrom(v1.AttrValue(**value))


@pytest.mark.slow
def test_a_damaged_node_never_shows_a_python_error(tmp_path, out):
    refusals = []
    for seed, (function, arrays) in enumerate(CASES.values()):
        graph, choose = with_constants(function, arrays), Random(seed)
        damage(choose.choice(graph.node[:-1]), choose)
        (tmp_path / "model.pb").write_bytes(graph.SerializeToString())
        try:
            streampack.build(tmp_path / "model.pb", out, target="onnx", output_node="y", dry_run=True)
        except StreampackError as refusal:
            refusals.append(str(refusal))
    assert len(refusals) > 150
    assert not list(filter(PYTHONS_WORDS.search, refusals))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'node { name: "x"\n op: 7 }', "from line 2, column 6"),
        (b'node { name: "\xff" }', "byte 14 is not UTF-8"),
    ],
)
def test_damaged_text_is_located(tmp_path, content, reason):
    (tmp_path / "model.pbtxt").write_bytes(content)
    with pytest.raises(SourceError, match=reason):
        streampack.inspect(tmp_path / "model.pbtxt")
