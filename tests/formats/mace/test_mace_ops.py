"""Whatever is lowered to MACE's ops computes what TensorFlow or ONNX Runtime does. The rest is refused."""

import re
from functools import partial

import hexagon_evaluator
import numpy as np
import pytest
import tensorflow as tf
from frozen import freeze
from lowering_cases import (
    MENU,
    RandomGraph,
    built,
    check_onnx,
    check_tensorflow_cases,
    with_inputs,
)
from mace_evaluator import error, evaluate, run_as_source
from onnx.helper import make_node as node
from support import ROOT, random, run, save_model

import streampack
from streampack.formats.mace.lowering import TABLE

SUPPORTED = """
    Abs Add AddN AddV2 AvgPool BatchMatMul BiasAdd ClipByValue ConcatV2 Conv2D Conv2DBackpropInput
    DepthToSpace DepthwiseConv2dNative Div Elu Exp ExpandDims Expm1 Floor FusedBatchNormV3 GatherV2 LeakyRelu
    LogSoftmax MatMul Max MaxPool Maximum Mean Min Minimum MirrorPad Mul Neg Pack Pad Pow Prod RealDiv Relu
    Relu6 Reshape ResizeBicubic ResizeBilinear ResizeNearestNeighbor Rsqrt Sigmoid Slice Softmax SpaceToDepth
    Split Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose Unpack
"""


pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["cpu", "gpu"])
def test_tensorflow_ops(tmp_path, runtime):
    lowered, refused = check_tensorflow_cases(
        tmp_path, lambda out, feeds, _: evaluate(out / "model.pb", feeds), target="mace", runtime=runtime
    )
    assert lowered >= {*(SUPPORTED if runtime == "cpu" else "Conv2D MatMul MaxPool Softmax").split()}
    assert all(refused[op] == {op} for op in ("Log1p", "Erfc", "DivNoNan", "FloorMod"))


def test_the_manual_lists_every_op():
    manual = (ROOT / "docs" / "mace.md").read_text()
    assert TABLE.keys() <= set(re.findall(r"\w+", manual.partition("| Family")[2].partition("\n\n")[0]))


def ranges_of(folder, graph, x):
    names = list(graph.shapes)[1:]
    results = run(save_model(folder / "all.onnx", graph.model(names)), x=x)
    lines = (f"{name}@@{y.min()},{y.max()}\n" for name, y in zip(["x", *names], [x, *results], strict=True))
    (folder / "ranges.txt").write_text("".join(lines))
    return folder / "ranges.txt"


def run_on_dsp(path, feeds):
    results = hexagon_evaluator.evaluate(path, {"x": feeds["x"].transpose(0, 2, 3, 1)})
    return [y.transpose(0, 3, 1, 2) if y.ndim == 4 else y for y in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "quantizes", "least"),
    [("cpu", False, 150), ("gpu", False, 75), ("cpu", True, 150), ("dsp", True, 20)],
)
def test_random_graphs(tmp_path, runtime, quantizes, least):
    errors = {}
    for seed in range(150):
        graph = RandomGraph(seed, MENU)
        source, x = (
            save_model(tmp_path / "m.onnx", graph.model(graph.outputs)),
            random(seed, *graph.shapes["x"]),
        )
        ranges = ranges_of(tmp_path, graph, x) if quantizes else None
        if built(source, out := tmp_path / str(seed), target="mace", runtime=runtime, ranges=ranges):
            compute = run_on_dsp if runtime == "dsp" else partial(run_as_source, is_onnx=True)
            errors[seed] = max(map(error, compute(out / "model.pb", {"x": x}), run(source, x=x)))
    assert len(errors) >= least
    # A wrong axis or weight gives errors near 1. Steps of 1/255 add up to several percent.
    assert not {seed: found for seed, found in errors.items() if not found < (0.15 if quantizes else 1e-5)}
    assert np.median(list(errors.values())) < 0.02


@pytest.mark.parametrize("runtime", ["cpu", "dsp"])
def test_quantized_image_ops(tmp_path, out, runtime):
    def function(x):
        x = tf.quantization.fake_quant_with_min_max_args(x, -4, 4)
        resized = tf.image.resize(x, (7, 9)), tf.compat.v1.image.resize_nearest_neighbor(x, (8, 12))
        bounded = (
            tf.quantization.fake_quant_with_min_max_args(y, -4, 4) for y in (tf.minimum(x, 0.5), 0.5 - x)
        )
        return *resized, *bounded, tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)

    feeds, expected = freeze(tmp_path / "model.pb", function, [random(0, 1, 4, 6, 4)])
    streampack.build(tmp_path / "model.pb", out, target="mace", runtime=runtime, dtype="uint8")
    found = (hexagon_evaluator.evaluate if runtime == "dsp" else evaluate)(out / "model.pb", feeds)
    assert all(error(*pair) < 0.02 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("runtime", ["cpu", "gpu"])
def test_exp_keeps_its_digits_over_the_whole_range(tmp_path, out, runtime):
    feeds = {"x": np.linspace(-87, 88, 120, dtype=np.float32).reshape(2, 3, 4, 5)}
    check_onnx(
        tmp_path, with_inputs([node("Exp", ["x"], ["y"])], {}, feeds), feeds, target="mace", runtime=runtime
    )
    np.testing.assert_allclose(*run_as_source(out / "model.pb", feeds, True), np.exp(feeds["x"]), rtol=1e-5)


@pytest.mark.parametrize("runtime", ["cpu", "gpu"])
@pytest.mark.parametrize("axis", [1, 3])
def test_log_softmax_far_below_the_smallest_probability(tmp_path, runtime, axis):
    feeds = {"x": 200 * random(0, 2, 3, 4, 5)}
    model = with_inputs([node("LogSoftmax", ["x"], ["y"], axis=axis)], {}, feeds)
    check_onnx(tmp_path, model, feeds, target="mace", runtime=runtime)


def test_negative_indexes_count_from_the_end_or_get_a_warning(tmp_path, out):
    feeds = {"at": np.int64([[-5, -1, 0], [4, 2, -2]])}
    model = with_inputs([node("Gather", ["w", "at"], ["y"])], {"w": random(0, 5, 3)}, feeds)
    assert not check_onnx(tmp_path, model, feeds, target="mace").notes
    (note,) = streampack.build(tmp_path / "m.onnx", out, target="mace", runtime="gpu").notes
    assert "indexes of 'y' must not be negative" in note


@pytest.mark.parametrize("shape", [(), (3, 4), (2, 3, 4, 5), (2, 30, 4, 5)])
def test_an_output_that_is_a_cast_of_a_constant(tmp_path, shape):
    nodes, feeds = [node("Cast", ["w"], ["c"], to=1), node("Relu", ["x"], ["y"])], {"x": random(0, 2)}
    model = with_inputs(nodes, {"w": random(1, *shape).astype(np.float16)}, feeds, ["y", "c"])
    check_onnx(tmp_path, model, feeds, target="mace")


@pytest.mark.parametrize("axes", [[0], [1, 2], [0, 2, 5], [4, 5], [0, 1, 2, 3, 4, 5]])
@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
def test_reductions_of_more_than_four_axes(tmp_path, op, axes):
    feeds = {"x": random(0, 2, 3, 4, 1, 5, 2)}
    check_onnx(
        tmp_path,
        with_inputs([node(op, ["x"], ["y"], axes=axes, keepdims=0)], {}, feeds),
        feeds,
        target="mace",
    )
