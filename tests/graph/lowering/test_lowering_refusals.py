"""What MACE and Barracuda say of a graph that they cannot have."""

import numpy as np
import pytest
import tensorflow as tf
from frozen import freeze
from lowering_cases import faults_in, with_inputs
from onnx import helper
from support import random, save_model

import streampack
from streampack import ConversionError
from streampack.graph.building.wires import Faults

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]
node = helper.make_node
both_targets = pytest.mark.parametrize("target", ["mace", "barracuda"])


def refusal_of(source, out, **options):
    with pytest.raises(ConversionError) as caught:
        streampack.build(source, out, **options)
    return str(caught.value)


def onnx_faults(tmp_path, nodes, weights, feeds, opset=17, **options):
    source = save_model(tmp_path / "m.onnx", with_inputs(nodes, weights, feeds, opset=opset))
    refusal = refusal_of(source, tmp_path / "out", **options)
    return faults_in(refusal, {one.output[0]: one.op_type for one in nodes})


@both_targets
@pytest.mark.parametrize("length", [1, 5000])
def test_the_message_is_short_however_many_ops_fail(tmp_path, out, target, length):
    names = ["x", *(f"{'n' * length}{index}" for index in range(599)), "y"]
    nodes = [
        node(f"{'O' * length}{index % 200}", [names[index]], [names[index + 1]], domain="ours")
        for index in range(600)
    ]
    source = save_model(
        tmp_path / "m.onnx",
        with_inputs(nodes, {}, {"x": random(0, 2)}, opset_imports=[helper.make_opsetid("ours", 1)]),
    )
    refusal = refusal_of(source, out, target=target)
    shown = 3 * refusal.count("no lowering")
    assert len(refusal) <= 1500
    assert 0 < shown < 600
    assert f"and {600 - shown} more, of ours.O" in refusal


def test_names_that_must_be_escaped_do_not_lengthen_the_list():
    faults = Faults()
    for index in range(99):
        faults.add("Op", f"{index}" + "\U000e0001" * 500, f"{index % 9}" * 999)
    assert 300 < len("; ".join(faults.listed())) < 1400


@both_targets
def test_an_op_that_was_replaced_keeps_its_own_name(tmp_path, target):
    """A MatMul becomes a Gemm, and a Conv takes in the batch norm after it."""
    weights = {
        "w": random(0, 2, 2, 1, 1, 1),
        "v": np.ones(2, np.float32),
        "none": np.ones((0, 2), np.float32),
    }
    nodes = [node("Conv", ["x", "w"], ["c"]), node("BatchNormalization", ["c", *"vvvv"], ["y"])]
    assert onnx_faults(tmp_path, nodes, weights, {"x": random(1, 1, 2, 3, 3, 3)}, target=target) == [
        ("Conv", "it is 3-D, and only 1-D and 2-D are lowered")
    ]
    nodes = [node("Slice", ["x", "at", "at", "at"], ["a"]), node("MatMul", ["a", "none"], ["b"])]
    weights |= {"at": [1], "none": np.ones((0, 2000), np.float32)}
    assert onnx_faults(
        tmp_path, [*nodes, node("Relu", ["b"], ["y"])], weights, {"x": random(1, 2, 3)}, target=target
    ) == [("MatMul", "one of its inputs is empty")]


@both_targets
def test_a_dropout_that_trains_is_not_dropped(tmp_path, target):
    nodes = [node("Dropout", ["x", "", "trains"], ["y"])]
    ((_, reason),) = onnx_faults(tmp_path, nodes, {"trains": True}, {"x": random(0, 4)}, target=target)
    assert "at random" in reason


def test_the_dsp_names_the_users_op(tmp_path, out):
    def function(x):
        x = tf.quantization.fake_quant_with_min_max_args(x, -4, 4)
        return tf.quantization.fake_quant_with_min_max_args(tf.exp(x, "power"), 0, 50)

    freeze(tmp_path / "model.pb", function, [random(0, 1, 4, 6, 4)])
    refusal = refusal_of(tmp_path / "model.pb", out, target="mace", runtime="dsp")
    assert [op for op, _ in faults_in(refusal, {"power": "Exp"})] == ["Exp"]


@both_targets
def test_an_op_inside_a_function_is_named(tmp_path, out, target):
    freeze(tmp_path / "model.pb", tf.function(lambda x: tf.cumsum(x, 1, name="inner")), [random(0, 2, 3)])
    assert "cannot run Cumsum at 'PartitionedCall/inner' (" in refusal_of(
        tmp_path / "model.pb", out, target=target
    )
