"""Whatever is lowered to Barracuda's layers computes what its source does. The rest is refused."""

import re

import numpy as np
import pytest
import tensorflow as tf
from barracuda_evaluator import load, run_as_source
from lowering_cases import (
    MENU,
    RandomGraph,
    built,
    check_frozen,
    check_onnx,
    check_tensorflow_cases,
    with_inputs,
)
from mace_evaluator import error
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from support import ROOT, make_model, random, run, save_model, value

import streampack
from streampack.formats.barracuda.lowering import TABLE

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]


@pytest.mark.slow
def test_tensorflow_ops(tmp_path):
    def compute(out, feeds, expected):
        return run_as_source(out / "model.nn", feeds, expected, False)

    lowered, refused = check_tensorflow_cases(tmp_path, compute, target="barracuda")
    assert len(lowered) > 130
    assert lowered >= {
        "Conv2DBackpropInput",
        "DepthwiseConv2dNative",
        "OneHot",
        "StridedSlice",
        "BatchMatMul",
    }
    # The translation spells these with ops that the graph does not have.
    spelled = ("Log1p", "FloorDiv", "MatrixBandPart", "GatherV2", "All", "Any", "ConcatV2", "Concat")
    assert lowered >= set(spelled)
    assert not set().union(*refused.values()) & {*spelled, "Identity"}
    assert (refused["FloorMod"], refused["Cumsum"], refused["TopKV2"]) == (
        {"FloorMod"},
        {"Cumsum"},
        {"TopKV2"},
    )


def test_the_manual_lists_every_op():
    manual = (ROOT / "docs" / "barracuda.md").read_text()
    assert TABLE.keys() <= set(re.findall(r"\w+", manual.partition("| Family")[2].partition("\n\n")[0]))


@pytest.mark.slow
def test_random_graphs_with_a_batch_of_any_size(tmp_path):
    free = 0
    for seed in range(150):
        graph = RandomGraph(seed, MENU)
        fixed, shape = graph.model(graph.outputs), graph.shapes["x"]
        for batch, model in ((shape[0], fixed), (3, graph.model(graph.outputs, "batch"))):
            source, out, x = (
                save_model(tmp_path / "m.onnx", model),
                tmp_path / f"{seed}.{batch}",
                random(seed, batch, *shape[1:]),
            )
            try:
                expected = run(source, x=x)
            except (
                Fail,
                InvalidArgument,
                RuntimeException,
            ):  # some graphs only fit the batch that they were made for
                continue
            if built(source, out, target="barracuda") and not load(out / "model.nn")[0].warnings:
                free += model is not fixed
                assert (
                    max(map(error, run_as_source(out / "model.nn", {"x": x}, expected, True), expected))
                    < 1e-5
                ), seed
    assert free > 50


@pytest.mark.parametrize("start", ["none", "given", "zeros"])
def test_two_lstms_over_a_sequence(tmp_path, out, start):
    weights = {"zero": [0], "size": [8], "one": [1]}
    nodes = [helper.make_node("Transpose", ["x"], ["y0"], perm=[1, 0, 2])]
    if start == "given":
        nodes.append(helper.make_node("Slice", ["y0", "zero", "one", "zero"], ["state"]))
    elif start == "zeros":
        nodes += [
            helper.make_node("Shape", ["x"], ["batch"], end=1),
            helper.make_node("Concat", ["one", "batch", "size"], ["shape"], axis=0),
            helper.make_node("ConstantOfShape", ["shape"], ["state"]),
        ]
    for n in range(2):
        weights |= {
            f"w{n}": random(n, 1, 32, 8),
            f"r{n}": random(n + 2, 1, 32, 8),
            f"b{n}": random(n + 4, 1, 64),
        }
        inputs = [f"y{n}", f"w{n}", f"r{n}", f"b{n}", *["", "state", "state"] * (start != "none")]
        nodes.append(helper.make_node("LSTM", inputs, [f"all{n}", "", f"c{n}"], hidden_size=8))
        nodes.append(helper.make_node("Squeeze", [f"all{n}", "one"], [f"y{n + 1}"]))
    model = make_model(nodes, weights, [value("x", ["batch", 5, 8])], [value("y2"), value("c0")])
    source, x = save_model(tmp_path / "m.onnx", model), random(9, 3, 5, 8)
    assert not streampack.build(source, out, target="barracuda", obfuscate="key").notes
    assert len(load(out / "model.nn")[0].memories) == 4
    expected = run(source, x=x)
    assert max(map(error, run_as_source(out / "model.nn", {"x": x}, expected, True), expected)) < 1e-5


def test_sampling(tmp_path, out):
    nodes = [
        helper.make_node("RandomNormalLike", ["x"], ["normal"], mean=1.0, scale=2.0),
        helper.make_node("RandomUniform", [], ["uniform"], low=2.0, high=5.0, shape=[50, 60]),
        helper.make_node("Multinomial", ["x"], ["chosen"], sample_size=2),
    ]
    model = make_model(
        nodes, {}, [value("x", ["batch", 3])], list(map(value, ["normal", "uniform", "chosen"]))
    )
    streampack.build(save_model(tmp_path / "m.onnx", model), out, target="barracuda")
    x, shapes = (
        np.log([[0.1, 0.7, 0.2]] * 1500),
        [np.empty(shape) for shape in ((1500, 3), (50, 60), (1500, 2))],
    )
    normal, uniform, chosen = run_as_source(out / "model.nn", {"x": x}, shapes, True)
    np.testing.assert_allclose(
        [normal.mean(), normal.std(), uniform.min(), uniform.max()], [1, 2, 2, 5], atol=0.15
    )
    np.testing.assert_allclose(np.bincount(chosen.ravel().astype(int)) / 3000, [0.1, 0.7, 0.2], atol=0.05)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_the_ops_that_tensorflows_are_spelled_with(tmp_path, dtype):
    def function(x, at, whole):
        return (
            tf.math.log1p(tf.abs(x)),
            tf.linalg.band_part(tf.transpose(x, [0, 2, 1]), 1, 2),
            tf.gather(x, at, axis=2, batch_dims=1),
            tf.math.floormod(x, 0.5),
            whole // -7,
            tf.truncatemod(whole, 4097),
        )

    whole = np.int32([-16_777_215, -4097, -7, -1, 0, 6, 7, 8193, 16_777_213])
    arrays = random(0, 2, 5, 7), np.int32([[6, 0, 3], [1, 1, 5]]), whole
    check_frozen(tmp_path, function, *arrays, tolerance=1e-6, target="barracuda", dtype=dtype)


def test_points_with_negative_indexes(tmp_path):
    feeds = {"x": random(0, 2, 3, 4, 5), "at": np.int64([[[-1, 0], [1, -4]], [[2, 3], [-3, -1]]])}
    nodes = [helper.make_node("GatherND", ["x", "at"], ["y"], batch_dims=1)]
    check_onnx(tmp_path, with_inputs(nodes, {}, feeds), feeds, target="barracuda")


@pytest.mark.parametrize(("op", "sign"), [("ReduceMax", -1), ("ReduceMin", 1)])
def test_an_infinite_extreme_is_told_from_the_last_finite_float(tmp_path, op, sign):
    feeds = {"x": sign * np.float32([[np.inf, np.inf], [np.inf, np.finfo(np.float32).max], [np.inf, 1]])}
    nodes = [helper.make_node(op, ["x"], ["m"], axes=[1]), helper.make_node("IsInf", ["m"], ["y"])]
    check_onnx(
        tmp_path, with_inputs(nodes, {}, feeds), feeds, [np.array([[1], [0], [0]])], target="barracuda"
    )


def test_integers_that_would_wrap_around_get_a_warning(tmp_path):
    nodes = [
        helper.make_node("Add", ["x", "x"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["wide"], to=TensorProto.INT32),
        helper.make_node("Mul", ["wide", "wide"], ["square"]),
        helper.make_node("Cast", ["square"], ["y"], to=TensorProto.UINT16),
    ]
    feeds = {"x": np.int8([-3, 60])}
    (note,) = check_onnx(tmp_path, with_inputs(nodes, {}, feeds), feeds, target="barracuda").notes
    assert note.endswith("do not wrap around at 'sum', 'y'")
