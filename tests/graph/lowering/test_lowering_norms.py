"""The normalizations that cannot be folded into a convolution."""

import numpy as np
import pytest
import tensorflow as tf
from lowering_cases import check_frozen, check_onnx, with_inputs
from onnx import helper
from support import random

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.usefixtures("no_waiting"),
    pytest.mark.parametrize(
        "options",
        [{"target": "mace"}, {"target": "mace", "runtime": "gpu"}, {"target": "barracuda"}],
        ids=["cpu", "gpu", "barracuda"],
    ),
]
node = helper.make_node
SHAPES = [(6,), (5, 3), (2, 3, 4), (2, 3, 4, 5), (1, 3, 4, 5), (2, 3, 2, 4, 5)]


def statistics(*shape):
    numbers = {name: random(seed, *shape) for seed, name in enumerate(("scale", "offset", "mean"))}
    return numbers | {"variance": 0.5 + random(3, *shape) ** 2}


def shapes_for(options):
    """The gpu only broadcasts along the channels of an image."""
    return SHAPES[3:5] if options.get("runtime") else SHAPES


@pytest.mark.parametrize("given", [(), ("scale", "offset"), ("scale", "offset", "mean", "variance")])
def test_a_batch_norm_of_any_rank_with_statistics_that_may_be_inputs(tmp_path, options, given):
    for shape in shapes_for(options) if given else SHAPES:
        vectors = statistics(shape[1] if shape[1:] else 1)
        nodes = [node("BatchNormalization", ["x", *vectors], ["n"], epsilon=0.1), node("Relu", ["n"], ["y"])]
        feeds = {"x": random(9, *shape)} | {name: vectors.pop(name) for name in given}
        check_onnx(tmp_path, with_inputs(nodes, vectors, feeds), feeds, **options)


def test_a_batch_norm_after_a_convolution_that_others_read(tmp_path, options):
    vectors, feeds = statistics(3), {"x": random(9, 2, 3, 4, 5)}
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("BatchNormalization", ["c", *vectors], ["n"]),
        node("Add", ["c", "n"], ["y"]),
    ]
    check_onnx(tmp_path, with_inputs(nodes, vectors | {"w": random(8, 3, 3, 2, 2)}, feeds), feeds, **options)


def test_a_batch_norm_with_statistics_for_each_pixel(tmp_path, options):
    vectors, feeds = statistics(3, 4, 5), {"x": random(9, 1, 3, 4, 5)}
    nodes = [node("BatchNormalization", ["x", *vectors], ["y"], spatial=0)]
    check_onnx(tmp_path, with_inputs(nodes, vectors, feeds, opset=8), feeds, **options)


@pytest.mark.parametrize("opset", [9, 15])
def test_a_batch_norm_that_trains(tmp_path, options, opset):
    results = ["y", "new_mean", "new_variance", *["saved_mean", "saved_variance"] * (opset < 14)]
    attributes = {"momentum": 0.7} | ({"training_mode": 1} if opset >= 14 else {})
    for shape in (shape for shape in shapes_for(options) if shape[1:]):
        vectors, feeds = statistics(3), {"x": random(9, *shape)}
        nodes = [node("BatchNormalization", ["x", *vectors], results, **attributes)]
        for outputs in (results[:1], results[:3]):
            check_onnx(tmp_path, with_inputs(nodes, vectors, feeds, outputs, opset=opset), feeds, **options)


def test_an_instance_norm(tmp_path, options):
    nodes = [node("InstanceNormalization", ["x", "scale", "offset"], ["y"])]
    for shape in (shape for shape in shapes_for(options) if shape[2:]):
        weights, feeds = {"scale": random(0, 3), "offset": random(1, 3)}, {"x": random(9, *shape)}
        check_onnx(tmp_path, with_inputs(nodes, weights, feeds), feeds, **options)


@pytest.mark.parametrize("is_training", [False, True])
def test_tensorflows_batch_norm_with_inputs_for_statistics(tmp_path, options, is_training):
    def function(x, *vectors):
        return tf.compat.v1.nn.fused_batch_norm(x, *vectors, is_training=is_training)[0]

    check_frozen(tmp_path, function, random(9, 2, 4, 5, 3), *statistics(3).values(), **options)


def test_a_batch_norm_of_halves_with_statistics_in_floats(tmp_path, options):
    vectors = statistics(3)
    feeds = {"x": random(9, 1, 3, 4, 5).astype(np.float16), "mean": vectors["mean"]}
    nodes = [node("BatchNormalization", ["x", *vectors], ["y"])]
    del vectors["mean"]
    check_onnx(tmp_path, with_inputs(nodes, vectors, feeds), feeds, tolerance=1e-3, **options)
