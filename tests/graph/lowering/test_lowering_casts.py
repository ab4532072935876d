"""Casts, in runtimes that compute in one type of float."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf
from lowering_cases import check_frozen, check_onnx, with_inputs
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, int4
from numpy import float16, float32, float64, int8, int32, int64
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support import random, save_model

import streampack
from streampack import ConversionError

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.usefixtures("no_waiting"),
    pytest.mark.parametrize("target", ["mace", "barracuda"]),
]
node = helper.make_node
CHAINS = [
    *(
        (old, float32)
        for old in (float16, bfloat16, float64, int8, int64, bool, float8_e4m3fn, float4_e2m1fn, int4)
    ),
    *((old, float16) for old in (float32, int8, float8_e4m3fn)),
    (float16, float64),
    *((float32, between, float32) for between in (float16, bfloat16, int32, bool)),
    (int8, int32, float32),
    (int64, int8, float32),
]


def casts(chain):
    """From w0 to w."""
    names = [*(f"w{index}" for index in range(len(chain) - 1)), "w"]
    return [
        node("Cast", [old], [new], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        for (old, new), dtype in zip(pairwise(names), chain[1:], strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: "-".join(np.dtype(one).name for one in chain))
def test_a_weight_behind_casts(tmp_path, target, chain):
    for size in (4, 40):
        for op, shape, x_shape, attributes in (
            ("Conv", (size, size, 1, 2), (1, size, 2, 3), {}),
            ("Conv", (size, size // 2, 3), (1, size, 4), {"group": 2}),
            ("Gemm", (size, size), (2, size), {"transB": 1}),
            ("Add", (1, size, 6, 7), (1, size, 6, 7), {}),
        ):
            weight, feeds = (
                (3 * random(0, *shape)).astype(chain[0]),
                {"x": random(1, *x_shape).astype(chain[-1])},
            )
            nodes = [*casts(chain), node(op, ["x", "w"], ["y"], **attributes)]
            model = with_inputs(nodes, {"w0": weight}, feeds, opset=23, ir_version=11)
            expected = ReferenceEvaluator(model).run(None, feeds)
            check_onnx(
                tmp_path, model, feeds, expected, 2e-3 if chain[-1] == float16 else 1e-5, target=target
            )


def test_halves_that_are_spelled_as_integers_and_must_be_transposed(tmp_path, target):
    weight = helper.make_tensor("w0", 10, [40, 40, 1, 2], random(0, 3200).astype(float16).tolist())
    nodes, feeds = (
        [*casts((float16, float32)), node("ConvTranspose", ["x", "w"], ["y"])],
        {"x": random(1, 1, 40, 2, 3)},
    )
    check_onnx(tmp_path, with_inputs(nodes, [weight], feeds), feeds, target=target)


def test_indexes_behind_a_cast(tmp_path, target):
    indexes, feeds = np.random.default_rng(0).integers(-5, 5, (40, 40)), {"x": random(1, 5)}
    model = with_inputs([*casts((int64, int32)), node("Gather", ["x", "w"], ["y"])], {"w0": indexes}, feeds)
    check_onnx(tmp_path, model, feeds, target=target)


def test_cast_like_a_value(tmp_path, target):
    nodes, feeds = (
        [node("CastLike", ["w0", "x"], ["w"]), node("Conv", ["x", "w"], ["y"])],
        {"x": random(1, 1, 40, 2, 3)},
    )
    model = with_inputs(nodes, {"w0": random(0, 40, 40, 1, 1).astype(float16)}, feeds)
    assert not check_onnx(tmp_path, model, feeds, target=target).notes


@pytest.mark.parametrize("stored", [float16, int8, float64])
def test_tensorflow_weights_behind_casts(tmp_path, target, stored):
    def weight(seed, *shape):
        return tf.cast(tf.constant((3 * random(seed, *shape)).astype(stored)), tf.float32)

    def function(x):
        x = tf.nn.bias_add(tf.nn.conv2d(x, weight(0, 3, 3, 4, 128), 1, "SAME"), weight(1, 128))
        x = tf.nn.depthwise_conv2d(x, weight(2, 3, 3, 128, 1), [1] * 4, "VALID")
        return tf.reduce_mean(x, [1, 2]) @ weight(3, 128, 10)

    check_frozen(tmp_path, function, random(4, 1, 5, 6, 4), target=target)


@pytest.mark.parametrize("chain", [(float16, float32), (float32, float16), (int8, float16)])
@pytest.mark.usefixtures("remove_large_files")
def test_a_large_weight_streams_through_its_cast(tmp_path, out, target, chain):
    weight, feeds = np.ones((4096, 4096, 1, 1), chain[0]), {"x": np.ones((1, 4096, 2, 2), chain[1])}
    source = save_model(
        tmp_path / "m.onnx",
        with_inputs([*casts(chain), node("Conv", ["x", "w"], ["y"])], {"w0": weight}, feeds),
    )
    tracemalloc.start()
    try:
        streampack.build(source, out, target=target, jobs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.size * 4 / 2
    with streampack.open(out) as pack:
        assert pack["w0"].sum(dtype=float64) == weight.size


def test_rounding_that_is_left_out_gets_a_warning_or_is_refused(tmp_path, out, target):
    def source(narrow):
        model = with_inputs(casts((float32, narrow, float32)), {}, {"w0": random(0, 4)}, ["w"], opset=19)
        return save_model(tmp_path / "m.onnx", model)

    (note,) = streampack.build(source(bfloat16), out, target=target).notes
    assert "does not round to 16 bits at 'w1'" in note
    with pytest.raises(ConversionError, match=r"Cast at 'w1' \(the runtime cannot round to float8_e4m3fn"):
        streampack.build(source(float8_e4m3fn), out, target=target)
