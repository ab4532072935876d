"""Each op against TensorFlow itself, in every way that its inputs can reach it."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from frozen import assert_matches, check, v1
from support import ROOT
from tensorflow_cases import CASES, IMAGE, NORM

import streampack
from streampack import ConversionError
from streampack.formats.tensorflow.translation.call import TABLE

pytestmark = pytest.mark.tensorflow

NEEDS_RANKS = (
    "Select( rows)?$|BiasAdd NCHW|.* 1-D|BatchMatMul.*True|OneHot [024]|Slice computed|GatherV2 batches"
    "|BatchToSpace|Conv2D computed"
)
RETIRED = {
    "TopK": ([], {"k": {"i": 3}}),
    **{
        f"BatchNormWithGlobalNormalization {scales}": (
            [NORM[name] for name in ("mean", "variance", "offset", "scale")],
            {"variance_epsilon": {"f": 0.01}, "scale_after_normalization": {"b": scales}},
        )
        for scales in (False, True)
    },
}


def after_transposes(function):
    """So that its inputs wait for a transpose, as they do after a convolution."""
    return lambda *inputs: function(
        *(tf.transpose(x, np.roll(range(len(x.shape)), -1)) if len(x.shape) > 1 else x for x in inputs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_fixed_shapes(tmp_path, name):
    function, arrays = CASES[name]
    check(tmp_path, function, *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_pending_transposes(tmp_path, name):
    function, arrays = CASES[name]
    rolled = [array.transpose(np.roll(np.arange(array.ndim), 1)) for array in arrays]
    check(tmp_path, after_transposes(function), *rolled)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_constant_inputs(tmp_path, name):
    function, arrays = CASES[name]
    check(tmp_path, lambda: function(*map(tf.constant, arrays)))


def check_unless_refused(folder, name, shapes, refused):
    function, arrays = CASES[name]
    with pytest.raises(ConversionError, match=r"\([^)]*--input-node") if refused else nullcontext():
        check(folder, function, *arrays, shapes=shapes)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_unknown_sizes(tmp_path, name):
    shapes = [[None] * (array.ndim - 1) + [*array.shape[-1:]] for array in CASES[name][1]]
    check_unless_refused(tmp_path, name, shapes, name == "Conv2D computed filter")


# Where not even the channels are known, a convolution is taken to have one group.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "Conv2D groups"])
def test_unknown_ranks(tmp_path, name):
    check_unless_refused(tmp_path, name, [None] * len(CASES[name][1]), re.match(NEEDS_RANKS, name))


@pytest.mark.parametrize("name", RETIRED)
def test_ops_that_tensorflow_only_runs_in_old_graphs(tmp_path, out, name):
    inputs, attributes = RETIRED[name]
    with tf.Graph().as_default() as graph:
        names = [
            v1.placeholder(tf.float32, IMAGE.shape, "x").op.name,
            *(tf.constant(x).op.name for x in inputs),
        ]
    old = graph.as_graph_def()
    old.versions.producer = 5
    node = old.node.add(name="y", op=name.split()[0], input=names)
    for key, value in {"T": {"type": 1}, **attributes}.items():
        node.attr[key].CopyFrom(v1.AttrValue(**value))
    (tmp_path / "model.pb").write_bytes(old.SerializeToString())
    with v1.Session(graph=tf.Graph()) as session:
        if name == "TopK":  # TensorFlow has lost its kernel
            expected = session.run(tf.nn.top_k(IMAGE, 3))[:1]
        else:
            expected = session.run(tf.import_graph_def(old, name="", return_elements=["y:0"]), {"x:0": IMAGE})
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    assert_matches(out, {"x": IMAGE}, expected)


def test_every_op_has_a_case():
    tested = {"Multinomial", "RandomUniform", "RandomStandardNormal", *(name.split()[0] for name in RETIRED)}
    tested |= {"ResourceGather", "ResourceGatherNd", "VariableShape"}  # in test_control_flow.py
    for function, arrays in CASES.values():
        with tf.Graph().as_default() as graph:
            function(*(v1.placeholder(array.dtype, array.shape) for array in arrays))
        tested.update(op.type for op in graph.get_operations())
    assert tested >= TABLE.keys()


def test_the_manual_lists_every_op():
    page = (ROOT / "docs" / "tensorflow.md").read_text()
    assert set(re.findall(r"\w+", page)) >= TABLE.keys()
