"""--input-node and --output-node on ONNX graphs."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support import cli, layers, make_model, mlp, random, run, save, save_model, stored, value

import streampack
from streampack import UsageError

WEIGHTS, X = layers(4), random(9, 3, 40)


@pytest.fixture
def source(tmp_path):
    model = mlp(WEIGHTS, inputs=[value("x", [2, 40])], outputs=[value("y", [2, 40])])
    model.graph.node[2].name = "third"
    return save_model(tmp_path / "model.onnx", model)


def test_the_middle_of_a_graph(source, out):
    ends = ["--input-node", "h0=?,40", "--output-node", "third", "--output-node", "h1"]
    assert cli("build", source, "-o", out, "--target", "onnx", *ends).returncode == 0
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    middle = X @ WEIGHTS["w1"]
    np.testing.assert_allclose(run(out / "model.onnx", h0=X), [middle @ WEIGHTS["w2"], middle], atol=1e-3)
    assert set(stored(out)) == {"w1", "w2"}
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize("shape", ["3,40", "[3, 40]", "3x40", (3, 40), [3, None], "-1,40"], ids=str)
def test_a_new_shape_reaches_the_outputs(source, out, shape):
    streampack.build(source, out, target="onnx", input_node={"x": shape})
    assert streampack.inspect(out).outputs[0].shape == [None if shape == "-1,40" else 3, 40]
    assert run(out / "model.onnx", x=X)[0].shape == (3, 40)


def test_other_ends_convert_only_the_new_weights(source, out):
    streampack.build(source, out, dtype="f16", output_node="h1")
    assert streampack.build(source, out, dtype="f16", output_node="h2", incremental=True).converted == 1


def test_one_result_of_a_node_and_a_weight_become_inputs(tmp_path, out):
    nodes = [helper.make_node("Split", ["x"], ["a", "b"]), helper.make_node("Sum", ["a", "b", "w"], ["y"])]
    source = save_model(tmp_path / "model.onnx", make_model(nodes, {"w": X[0]}, [value("x", [2, 40])]))
    streampack.build(source, out, target="onnx", input_node=["b", "w"])
    (result,) = run(out / "model.onnx", x=X[:2], b=X[2:], w=X[1])
    np.testing.assert_allclose(result[0], X.sum(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_node": "thrid"}, "no value or node 'thrid'"),
        ({"input_node": "x=40"}, "has 2 axes, not 1"),
        ({"input_node": "x=false"}, "only takes a shape"),
        ({"input_node": "x=3,a"}, "NAME=SHAPE"),
        ({"input_node": ["x", "x=1,40"]}, "twice"),
    ],
)
def test_bad_ends(source, out, options, message):
    with pytest.raises(UsageError, match=message):
        streampack.build(source, out, **options)


def test_weights_alone_have_no_ends(tmp_path, out):
    with pytest.raises(UsageError, match="need a graph"):
        streampack.build(save(tmp_path / "model.safetensors", WEIGHTS), out, output_node="w0")
