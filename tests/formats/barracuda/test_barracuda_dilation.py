"""Dilated convolutions, whose filters get zeros between their taps."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf
from frozen import freeze
from lowering_cases import check_frozen, check_onnx, with_inputs
from onnx import helper
from support import random, save_model

import streampack
from streampack import ConversionError

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]
node = helper.make_node


@pytest.mark.parametrize(("groups", "count"), [(1, 48), (4, 48), (48, 48), (48, 144)])
@pytest.mark.parametrize("rank", [1, 2])
def test_onnx_convolutions(tmp_path, rank, groups, count):
    weights = {"w": random(0, count, 48 // groups, *(3, 4)[:rank]), "b": random(1, count)}
    feeds = {"x": random(2, 2, 48, *(9, 11)[:rank])}
    # With the largest dilation, most taps only ever see padding.
    for dilations, stride in product(((2, 3), (1, 2), (12, 12)), (1, 2)):
        pads = [*dilations[:rank], *(2 * dilation for dilation in dilations[:rank])]
        window = {"dilations": dilations[:rank], "strides": [stride] * rank, "pads": pads}
        nodes = [node("Conv", ["x", "w", "b"], ["y"], group=groups, **window)]
        check_onnx(tmp_path, with_inputs(nodes, weights, feeds), feeds, target="barracuda")


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_convolutions(tmp_path, rank):
    nodes = [node("ConvTranspose", ["x", "w"], ["y"], dilations=[2, 3][:rank], strides=[2] * rank)]
    weights, feeds = {"w": random(0, 24, 20, *(3, 2)[:rank])}, {"x": random(1, 1, 24, *(4, 5)[:rank])}
    check_onnx(tmp_path, with_inputs(nodes, weights, feeds), feeds, target="barracuda")


def test_a_filter_of_halves_that_takes_in_a_batch_norm(tmp_path):
    nodes = [
        node("Cast", ["h"], ["w"], to=1),
        node("Conv", ["x", "w"], ["c"], dilations=[2, 2]),
        node("BatchNormalization", ["c", *"vvvv"], ["y"]),
    ]
    weights = {"h": random(0, 32, 32, 3, 3).astype(np.float16), "v": 1 + random(1, 32) ** 2}
    feeds = {"x": random(2, 1, 32, 7, 8)}
    check_onnx(tmp_path, with_inputs(nodes, weights, feeds), feeds, target="barracuda")
    assert streampack.inspect(tmp_path / "out").ops == {"Conv2D": 1}


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_tensorflow_convolutions(tmp_path, padding):
    def function(x):
        return (
            tf.nn.conv2d(x, random(0, 3, 3, 64, 16), 1, padding, dilations=2),
            tf.nn.atrous_conv2d(x, random(1, 3, 3, 64, 16), 3, padding),
            tf.nn.depthwise_conv2d(x, random(2, 3, 3, 64, 2), [1] * 4, padding, dilations=[2, 3]),
            tf.nn.convolution(x[:, 0], random(3, 3, 64, 16), padding=padding, dilations=[4]),
            tf.nn.conv1d(x[:, 0], random(4, 3, 64, 16), 1, padding, dilations=2),
        )

    x, shapes = random(5, 3, 9, 10, 64), [[None, 9, 10, 64]]
    assert not check_frozen(tmp_path, function, x, shapes=shapes, target="barracuda").notes


@pytest.mark.usefixtures("remove_large_files")
def test_the_limits_are_those_of_the_manual(tmp_path, out):
    def model(count, dilation):
        feeds = {"x": random(0, 1, 512, dilation + 1, dilation + 1)}
        nodes = [node("Conv", ["x", "w"], ["y"], dilations=[dilation] * 2)]
        return with_inputs(nodes, {"w": random(1, count, 512, 2, 2)}, feeds), feeds

    check_onnx(tmp_path, *model(512, 7), target="barracuda")
    for count, dilation, limit in ((513, 2, "1,048,576"), (512, 8, "16,777,216")):
        source = save_model(tmp_path / "m.onnx", model(count, dilation)[0])
        with pytest.raises(ConversionError, match=rf"Conv at 'y' \(.*the limit is {limit}\)"):
            streampack.build(source, out, target="barracuda")


def test_a_refusal_names_the_convolution_between_the_moves_of_an_atrous_one(tmp_path, out):
    def function(x):
        return tf.nn.atrous_conv2d(x, random(0, 3, 3, 64, 64), 40, "SAME", name="wide")

    freeze(tmp_path / "model.pb", function, [random(1, 1, 4, 4, 64)])
    with pytest.raises(ConversionError, match=r"cannot run Conv2D at 'wide' \(Barracuda has no dilation"):
        streampack.build(tmp_path / "model.pb", out, target="barracuda")
