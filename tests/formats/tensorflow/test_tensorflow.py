"""Whole TensorFlow graphs: real ones, Keras models, their ends, and what is refused."""

import json
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from frozen import assert_matches, check, freeze, freeze_keras, ops, v1
from mace_evaluator import error, evaluate
from support import cli, random, run, stored
from tensorflow.python.tools.optimize_for_inference_lib import optimize_for_inference

import streampack
from streampack import ConversionError, UsageError

pytestmark = pytest.mark.tensorflow

RUNNING = [
    *("cifar10_cnn", "espcn_x2", "fsrcnn_small_x2", "kws_dnn", "kws_ds_cnn", "lstm_unrolled", "mnist_fc"),
    *(
        "mnist_mlp_batch10",
        "mobilenet_v1_025_features",
        "regression",
        "text_axpy",
        "text_sample",
        "tf2_dense",
    ),
]
REFUSED = {
    "kws_gru": "TensorArrayV3 at .*only the tensor lists of TensorFlow 2.*--output-node",
    "mtcnn": "CropAndResize at .*NonMaxSuppressionV2 at .*--weights-only",
    "text_function_library": "_nGraphEncapsulate at .*--output-node",
    "text_fused_matmul": "_FusedMatMul at .*--output-node",
    "unfrozen_training_graph": "not frozen.*convert_variables_to_constants",
}
X = random(0, 2, 9, 11, 4)


def sample(samples, name):
    folder = samples / "graphdef" / name
    return folder, json.loads((folder / "case.json").read_text())


def test_every_sample_is_listed(samples):
    names = {path.name for path in (samples / "graphdef").iterdir() if path.is_dir()}
    assert names == {*RUNNING, *REFUSED, "saved_model_dir"}


def test_a_saved_model_of_tensorflow_1(samples, out):
    folder = samples / "graphdef" / "saved_model_dir"
    streampack.build(folder, out, target="onnx")
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(folder)).signature_def["serving_default"]
        ((name, given),), (result,) = signature.inputs.items(), signature.outputs.values()
        assert_matches(out, {name: X}, session.run([result.name], {given.name: X}))


@pytest.mark.parametrize("has_shapes", [True, False])
@pytest.mark.parametrize("name", RUNNING)
def test_samples_match_tensorflow(samples, out, name, has_shapes):
    folder, case = sample(samples, name)
    inputs = [
        f"{given['node']}={','.join(map(str, given['shape']))}" if has_shapes else given["node"]
        for given in case["inputs"]
    ]
    outputs = [given["node"] for given in case["outputs"]]
    streampack.build(folder / case["model"], out, target="onnx", input_node=inputs, output_node=outputs)
    feeds = {given["node"]: np.load(folder / given["file"]) for given in case["inputs"]}
    assert_matches(out, feeds, [np.load(folder / given["file"]) for given in case["outputs"]], 1e-4)
    assert streampack.verify(out, source=folder / case["model"]).ok


@pytest.mark.parametrize("name", ["tf_cnn", "tf_quant", "tf_2018"])
def test_mace_samples_match_tensorflow(samples, out, name):
    folder = samples / "mace" / name
    streampack.build(folder / "model.pb", out, target="onnx", output_node=["output"])
    assert_matches(out, {"input": np.load(folder / "input.npy")}, [np.load(folder / "expected.npy")], 1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_other_samples_are_refused_before_anything_is_written(samples, out, name):
    folder, case = sample(samples, name)
    with pytest.raises(streampack.StreampackError, match=REFUSED[name]):
        streampack.build(folder / case["model"], out, target="onnx")
    assert not list(out.glob("*.data"))


@pytest.mark.parametrize("name", [*RUNNING[:-3], "kws_gru", "mtcnn"])
def test_weights_only_gives_tensorflows_constants(samples, out, name):
    folder, case = sample(samples, name)
    streampack.build(folder / case["model"], out, weights_only=True)
    graph = v1.GraphDef.FromString((folder / case["model"]).read_bytes())
    arrays = {
        node.name: tf.make_ndarray(node.attr["value"].tensor) for node in graph.node if node.op == "Const"
    }
    assert stored(out) == {
        name: (array.dtype.name, array.shape, array.tobytes())
        for name, array in arrays.items()
        if array.dtype != object
    }
    assert streampack.inspect(folder / case["model"]).ops == case["op_types"]


def test_inspect_shows_the_ends_that_a_build_finds(samples, out):
    folder, _ = sample(samples, "mnist_fc")
    shown = cli("inspect", folder / "frozen.pb").stdout
    assert all(part in shown for part in ("X", "output", "MatMul"))
    found = streampack.inspect(folder / "frozen.pb")
    assert [end.name for end in (*found.inputs, *found.outputs)] == ["X", "output"]
    streampack.build(folder / "frozen.pb", out, target="onnx")
    assert_matches(out, {"X": np.load(folder / "input0.npy")}, [np.load(folder / "output0.npy")])


def check_keras(folder, model, *arrays, batch=None):
    feeds, expected = freeze_keras(folder, model, arrays, batch)
    streampack.build(folder / "model.pb", folder / "out", target="onnx")
    assert_matches(folder / "out", feeds, expected, 1e-4)
    return streampack.inspect(folder / "out").ops


@pytest.mark.slow
@pytest.mark.usefixtures("remove_large_files")
@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0"])
def test_keras_applications(tmp_path, name):
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    counts = check_keras(tmp_path, model, random(0, 2, 224, 224, 3))
    assert counts.get("Transpose", 0) <= 2
    assert name == "EfficientNetB0" or not {"Mul", "Div", "Sqrt", "Sub"} & counts.keys()


@pytest.mark.parametrize("batch", [None, 2])
def test_keras_transformer_encoder(tmp_path, batch):
    layers, tokens = keras.layers, keras.Input((7,), dtype="int32")
    x = layers.Embedding(100, 48, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(3, 16)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(48)(layers.Dense(96, "gelu")(layers.Dropout(0.1)(x))))
    model = keras.Model(tokens, layers.GlobalAveragePooling1D()(x))
    check_keras(tmp_path, model, np.int32([[5, 9, 99, 1, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7]]), batch=batch)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_keras_unrolled_rnns(tmp_path, kind):
    recurrent = keras.layers.Bidirectional(
        getattr(keras.layers, kind)(20, unroll=True, return_sequences=True)
    )
    check_keras(tmp_path, keras.Sequential([keras.Input((5, 30)), recurrent]), random(0, 2, 5, 30))


def test_keras_decoder_of_any_size(tmp_path):
    layers = keras.layers
    stack = [
        layers.SeparableConv2D(8, 3, padding="same", dilation_rate=2),
        layers.Conv2DTranspose(30, (3, 4), strides=(2, 3), padding="same"),
        layers.BatchNormalization(),
        layers.PReLU(shared_axes=[1, 2]),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.GroupNormalization(5),
        layers.UpSampling2D(),
        layers.Cropping2D(((1, 2), (0, 3))),
    ]
    check_keras(tmp_path, keras.Sequential([keras.Input(X.shape[1:]), *stack]), X)


def normalized(x, seed, is_fused, channels=40):
    scale, offset, mean = (random(seed + step, channels) for step in range(3))
    variance = 0.5 + random(seed + 3, channels) ** 2
    if is_fused:
        return v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]
    return tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)


def three_layers(x, seeds=(10, 20, 30), is_fused=True):
    for index, seed in enumerate(seeds):
        kernel = tf.constant(random(index, 3, 3, x.shape[-1], 40) / 9, name=f"kernel{index}")
        x = tf.nn.relu(normalized(tf.nn.conv2d(x, kernel, 1, "SAME", name=f"conv{index}"), seed, is_fused))
    return x


@pytest.mark.parametrize("dtype", ["keep", "f16", "int8"])
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_changed_batch_norm_converts_only_what_is_derived_from_it(tmp_path, out, is_fused, dtype):
    def build(seeds, folder):
        feeds, expected = freeze(tmp_path / "model.pb", lambda x: three_layers(x, seeds, is_fused), [X])
        report = streampack.build(tmp_path / "model.pb", folder, target="onnx", dtype=dtype, incremental=True)
        assert_matches(folder, feeds, expected, {"keep": 1e-5, "f16": 2e-3, "int8": 3e-2}[dtype])
        return report

    build((10, 20, 30), out)
    assert {"Conv": 3, "Relu": 3, "Transpose": 2}.items() <= streampack.inspect(out).ops.items()
    derived = {"kernel1", "conv1/bias" if is_fused else "batchnorm_1/sub"}
    derived |= {"kernel1.scale"} if dtype == "int8" else set()
    report = build((10, 21, 30), out)
    assert report.converted == len(derived)
    assert {change.name for change in report.difference.changed} == derived
    build((10, 21, 30), tmp_path / "fresh")
    assert stored(out) == stored(tmp_path / "fresh")
    assert streampack.verify(out, source=tmp_path / "model.pb").ok


@pytest.mark.parametrize("is_fused", [True, False])
def test_nothing_is_folded_into_a_result_or_a_kernel_that_others_read(tmp_path, is_fused):
    def function(x):
        kernel = tf.constant(random(1, 3, 3, 4, 40))
        first, second, third = (tf.nn.conv2d(x, kernel, 1, "SAME") for _ in range(3))
        alias = tf.reshape(third, third.shape)
        biased = tf.nn.bias_add(second, random(2, 40))
        results = [normalized(y, seed, is_fused) for seed, y in enumerate((first, biased, alias))]
        return *results, first, biased * random(3, 40), alias

    check(tmp_path, function, X)


def test_factors_fold_into_every_kind_of_product(tmp_path):
    def function(x):
        kernel = random(1, 3, 3, 4, 40)
        depthwise = tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME")
        transposed = tf.nn.conv2d_transpose(x, random(2, 3, 3, 40, 4), [2, 18, 22, 40], 2)
        rows = tf.reshape(x, [18, 44])
        dense = tf.matmul(rows, random(3, 44, 40)), tf.matmul(rows, random(4, 40, 44), transpose_b=True)
        results = [normalized(y, 5, False, y.shape[-1]) for y in (depthwise, transposed, *dense)]
        return [(y - random(6, y.shape[-1])) / random(7, y.shape[-1]) for y in results]

    assert not {"Add", "Sub", "Mul", "Div"} & check(tmp_path, function, X).keys()


def test_any_node_can_be_an_end(tmp_path, out):
    def function(x):
        first, second = tf.split(tf.math.lgamma(x), 2, name="halves")
        return tf.math.digamma(tf.add(first, tf.square(second), name="sum"))

    freeze(tmp_path / "model.pb", function, [X])
    with pytest.raises(ConversionError, match=r"Digamma at 'Digamma'; Lgamma at 'Lgamma'.*--output-node"):
        streampack.build(tmp_path / "model.pb", out, target="onnx")
    ends = {"input_node": ["halves:0", "halves:1=?,4"], "output_node": ["sum", "Square:0"]}
    streampack.build(tmp_path / "model.pb", out, target="onnx", **ends)
    x, y = random(1, 3, 4), random(2, 3, 4)
    assert_matches(out, {"halves:0": x, "halves:1": y}, [x + y * y, y * y])
    with pytest.raises(UsageError, match=r"no node 'Sum'.*'sum'"):
        streampack.build(tmp_path / "model.pb", out, target="onnx", output_node=["Sum"])


def test_a_style_network_after_optimize_for_inference(tmp_path, out):
    """Compared with the graph before: with this batch and last stride, TensorFlow's fused kernel is wrong."""

    def layer(x, seed, stride=1):
        x = tf.nn.conv2d(x, random(seed, 3, 3, 12, 12) / 9, stride, "VALID")
        return tf.nn.relu(x * random(seed + 1, 12) + random(seed + 2, 12))

    def network(x):
        margins = [[0, 0], [1, 1], [1, 1], [0, 0]]
        x = layer(tf.pad(x, margins, "REFLECT"), 0)
        x = layer(tf.pad(v1.image.resize_bilinear(x, [18, 22]), margins, "REFLECT"), 3)
        return layer(v1.image.resize_bilinear(x, [26, 31], align_corners=True), 6, stride=4)

    path = tmp_path / "model.pb"
    feeds, expected = freeze(path, network, [random(0, 2, 9, 11, 12)])
    graph = optimize_for_inference(v1.GraphDef.FromString(path.read_bytes()), ["x0"], ["y0"], 1)
    assert sum(node.op.startswith("Fused") for node in graph.node) == 3
    path.write_bytes(graph.SerializeToString())
    streampack.build(path, out, target="onnx", output_node="y0")
    assert_matches(out, feeds, expected)
    counts = streampack.inspect(out).ops
    assert (counts["Transpose"], counts["Pad"], counts.get("Mul")) == (2, 2, None)


def test_training_leftovers_are_dropped(tmp_path):
    def function(x):
        is_training = v1.placeholder_with_default(False, [])
        with tf.control_dependencies([tf.no_op(), tf.debugging.assert_less(x, 99.0)]):
            x = tf.stop_gradient(tf.identity_n([x, x])[1])
        skipped, taken = ops.Switch(data=x, pred=is_training)
        return ops.Merge(inputs=[tf.nn.relu(skipped), tf.math.lgamma(taken)])[0]

    assert check(tmp_path, function, X) == {"Relu": 1}


def test_calls_into_the_function_library(tmp_path):
    @tf.function
    def inner(x, y):
        values, indexes = tf.nn.top_k(tf.split(x, 2, 3)[1] @ random(1, 2, 600), 3)
        return indexes, values + y

    @tf.function
    def outer(x):
        return inner(x, tf.constant(1.0))[1] * inner(-x, x[..., :3])[1], inner(x, x[..., 1:])[0]

    check(tmp_path, outer, X)


def test_uniform_numbers(tmp_path, out):
    def function(x):
        return tf.random.uniform(tf.shape(x), 2, 5), tf.random.normal([50, 60], 1, 2)

    freeze(tmp_path / "model.pb", function, [X], [[None] * 4])
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    uniform, normal = run(out / "model.onnx", x0=X)
    assert (uniform.shape, normal.shape) == (X.shape, (50, 60))
    assert 2 <= uniform.min() < 2.1
    assert 4.9 < uniform.max() < 5
    np.testing.assert_allclose([normal.mean(), normal.std()], [1, 2], atol=0.25)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_short_uniform_numbers_stay_below_one(tmp_path, out, dtype):
    def function(x):
        return tf.cast(ops.RandomUniform(shape=[200, 200], dtype=dtype), tf.float32) + x

    freeze(tmp_path / "model.pb", function, [zero := np.zeros(1, "f4")])
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    assert 0.99 < run(out / "model.onnx", x0=zero)[0].max() < 1


def test_a_dead_channel_of_a_large_weight_is_zero_in_uint8(tmp_path, out):
    def function(x):
        quantized = partial(tf.quantization.fake_quant_with_min_max_args, min=-8, max=8)
        highs = np.float32([0] + [1] * 39)
        kernel = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            random(1, 3, 3, 4, 40) / 5, -highs, highs
        )
        return quantized(tf.nn.conv2d(quantized(x), kernel, 1, "SAME"))

    feeds, (expected,) = freeze(tmp_path / "model.pb", function, [X[:1]])
    streampack.build(tmp_path / "model.pb", out, target="mace", dtype="uint8")
    (found,) = evaluate(out / "model.pb", feeds)
    assert error(found, expected) < 0.05
    assert not found[..., 0].any()


def test_groups_that_unknown_channels_hide_fail_when_the_model_runs(tmp_path, out):
    def function(x, sizes):
        return tf.nn.conv2d_transpose(x, random(1, 1, 1, 3, 4), sizes, 1)

    feeds, _ = freeze(tmp_path / "model.pb", function, [X, np.int32([2, 9, 11, 6])])
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(out / "model.onnx", **feeds)


def test_samples_follow_the_logits(tmp_path, out):
    logits = np.log(np.float32([[0.1, 0.7, 0.2]]))
    freeze(tmp_path / "model.pb", lambda x: ops.Multinomial(logits=x, num_samples=3000), [logits])
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    np.testing.assert_allclose(
        np.bincount(run(out / "model.onnx", x0=logits)[0][0]) / 3000, [0.1, 0.7, 0.2], atol=0.05
    )


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("has_switches", [False, True])
def test_a_placeholder_with_a_value_decides_a_condition(tmp_path, out, has_switches, is_training):
    def function(x, flag, share):
        (v1.disable_control_flow_v2 if has_switches else v1.enable_control_flow_v2)()
        try:
            factor = tf.cond(flag, lambda: tf.constant(2.0), lambda: tf.constant(3.0))
            skipped, taken = (lambda: tf.math.lgamma(x)), (lambda: tf.nn.relu(x) * share)
            return factor * tf.cond(flag, *(taken, skipped)[:: 1 if is_training else -1])
        finally:
            v1.enable_control_flow_v2()

    feeds, expected = freeze(tmp_path / "model.pb", function, [X, np.array(is_training), np.float32(0.5)])
    with pytest.raises(ConversionError, match=r"not constant.*--input-node" if has_switches else "Lgamma at"):
        streampack.build(tmp_path / "model.pb", out, target="onnx", output_node="y0")
    streampack.build(
        tmp_path / "model.pb", out, target="onnx", output_node="y0", input_node={"x1": is_training, "x2": 0.5}
    )
    assert_matches(out, {"x0": feeds["x0"]}, expected)


def test_a_batch_norm_in_f16_computes_in_f32(tmp_path):
    ones = np.ones(4, np.float32)
    normalize = partial(
        v1.nn.fused_batch_norm, scale=ones, offset=ones, mean=ones * 300, variance=ones / 7, is_training=False
    )
    check(tmp_path, lambda x: normalize(x)[0], (X + 300).astype(np.float16), tolerance=2e-3)


def test_an_inner_input_gets_the_type_that_its_reader_takes(tmp_path, out):
    jpeg = tf.io.encode_jpeg(np.zeros((2, 2, 3), np.uint8)).numpy()
    freeze(tmp_path / "model.pb", lambda: tf.cast(ops.DecodeJpeg(contents=jpeg), tf.float32), [])
    streampack.build(tmp_path / "model.pb", out, target="onnx", input_node="DecodeJpeg")
    assert streampack.inspect(out).inputs[0].dtype == "uint8"


def test_a_shape_that_the_filters_do_not_fit(tmp_path, out):
    freeze(tmp_path / "model.pb", three_layers, [X])
    with pytest.raises(ConversionError, match="has 3 channels, and its filter takes 4"):
        streampack.build(tmp_path / "model.pb", out, target="onnx", input_node="x0=1,4,9,3")
    report = streampack.build(tmp_path / "model.pb", out, target="onnx", input_node="x0=1,4,9,8")
    assert "another rank or last size" in report.notes[0]
