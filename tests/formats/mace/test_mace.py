"""Target `mace`: whole models, against MACE's own converter and the frameworks."""

import json

import hexagon_evaluator
import keras
import numpy as np
import pytest
import tensorflow as tf
from frozen import freeze, freeze_keras, ops
from mace_evaluator import arguments, error, evaluate, load, run_as_source
from onnx import TensorProto, helper
from support import cli, files, make_model, mlp, random, run, save_model, value

import streampack
from streampack import ConversionError, UsageError
from streampack.formats.mace.mace_pb2 import MultiNet
from streampack.formats.mace.writer import MaceWriter

pytestmark = pytest.mark.tensorflow

SAMPLES = {"tf_cnn": "model.pb", "onnx_cnn": "model.onnx", "tf_quant": "model.pb", "tf_2018": "model.pb"}
# MACE's own error on tf_quant, on its runtime.
UINT8_ERROR = 0.013


def sample_error(folder, path):
    feeds, expected = {"input": np.load(folder / "input.npy")}, np.load(folder / "expected.npy")
    if load(path)[0].op[-1].node_input:
        return error(*hexagon_evaluator.evaluate(path, feeds), expected)
    return error(*run_as_source(path, feeds, "onnx" in folder.name), expected)


def build_sample(samples, name, out, **options):
    folder = samples / "mace" / name
    streampack.build(folder / SAMPLES[name], out, **{"target": "mace"} | options)
    return folder


def test_the_evaluators_reproduce_maces_own_samples(samples):
    paths = sorted((samples / "mace").glob("*/mace_*.pb"))
    assert len(paths) == 11
    for path in paths:
        tolerance = 1e-3 if "half" in path.name else 1e-6 if path.stem == "mace_cpu" else 0.03
        assert sample_error(path.parent, path) < tolerance, path


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"dtype": "f16", "rule": "*=f16"}, 2e-3),
        ({"dtype": "bf16"}, 3e-2),
        ({"dtype": "f16", "runtime": "gpu", "winograd": 2, "obfuscate": "key"}, 2e-3),
    ],
)
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_match_their_frameworks(samples, out, name, options, tolerance):
    folder = build_sample(samples, name, out, **options)
    assert sample_error(folder, out / "model.pb") < tolerance
    assert streampack.verify(out, folder / SAMPLES[name]).ok
    assert streampack.diff(folder / SAMPLES[name], out).equal or "obfuscate" in options


@pytest.mark.parametrize(("dtype", "tolerance"), [("keep", 1e-4), ("f16", 1e-2)])
@pytest.mark.parametrize("name", ["mobilenet_v1_025_features", "kws_ds_cnn", "kws_dnn", "espcn_x2"])
def test_public_graphs_match_tensorflow(samples, out, name, dtype, tolerance):
    folder = samples / "graphdef" / name
    case = json.loads((folder / "case.json").read_text())
    inputs = [f"{given['node']}={','.join(map(str, given['shape']))}" for given in case["inputs"]]
    outputs = [given["node"] for given in case["outputs"]]
    streampack.build(
        folder / case["model"], out, target="mace", dtype=dtype, input_node=inputs, output_node=outputs
    )
    found = evaluate(
        out / "model.pb", {given["node"]: np.load(folder / given["file"]) for given in case["inputs"]}
    )
    assert (
        max(
            error(y, np.load(folder / given["file"])) for y, given in zip(found, case["outputs"], strict=True)
        )
        < tolerance
    )


def test_mobilenet_v2_is_folded(tmp_path, out):
    model = keras.applications.MobileNetV2((96, 96, 3), 0.35, weights=None, classifier_activation=None)
    feeds, expected = freeze_keras(tmp_path, model, [random(0, 1, 96, 96, 3)], 1)
    streampack.build(tmp_path / "model.pb", out, target="mace")
    assert error(*evaluate(out / "model.pb", feeds), *expected) < 1e-4
    assert not streampack.inspect(out).ops.keys() & {"Activation", "BatchNorm", "Transpose"}


def outline(path, skipped=()):
    """What the runtime reads, without names, offsets or the order of the tensors."""
    net, stored = load(path)
    tensors = {tensor.name: tensor for tensor in net.tensors}
    rows, numbers = [arguments(net), net.data_type], []
    rows += [
        (end.name, end.dims, end.data_type, end.data_format) for end in (*net.input_info, *net.output_info)
    ]
    for op in (op for op in net.op if op.type not in skipped):
        given = {name: found for name, found in arguments(op).items() if name not in skipped}
        weights = [tensors[name] for name in op.input if name in tensors]
        rows.append(
            (op.type, given, op.padding, op.out_max_byte_size, [(w.dims, w.data_type) for w in weights])
        )
        numbers += [stored[w.name].astype(float) for w in weights if w.data_size]
    return rows, numbers


def assert_agree(ours, theirs, skipped=(), **tolerance):
    (rows, numbers), (their_rows, their_numbers) = outline(ours, skipped), outline(theirs, skipped)
    assert rows == their_rows
    for pair in zip(numbers, their_numbers, strict=True):
        np.testing.assert_allclose(*pair, **tolerance)


@pytest.mark.parametrize(
    ("winograd", "theirs"), [(None, "mace_gpu_half.pb"), (4, "mace_gpu_half_winograd4.pb")]
)
@pytest.mark.parametrize("name", ["tf_cnn", "onnx_cnn"])
def test_gpu_nets_agree_with_maces(samples, out, name, winograd, theirs):
    folder = build_sample(samples, name, out, runtime="gpu", dtype="f16", winograd=winograd)
    # From ONNX, MACE copies attributes that nothing reads, and keeps a Flatten that our Reduce does.
    skipped = ("Reshape", "keepdims", "group", "kernels", "axis", "data_format") if name == "onnx_cnn" else ()
    assert_agree(out / "model.pb", folder / theirs, skipped, rtol=1e-3)


def test_the_dsp_net_agrees_with_maces(samples, out):
    folder = samples / "mace" / "tf_quant"
    build_sample(samples, "tf_quant", out, runtime="dsp", ranges=folder / "ranges.txt")
    assert_agree(out / "model.pb", folder / "mace_dsp.pb", ("find_range_every_time",), rtol=1e-5)
    assert sample_error(folder, out / "model.pb") < 0.03
    net, _ = load(out / "model.pb")
    assert [node.node_id for node in (*net.tensors, *net.op)] == list(range(len(net.tensors) + len(net.op)))


@pytest.mark.parametrize("key", [None, "key"])
def test_the_uint8_net_has_maces_weights(samples, out, key):
    folder = samples / "mace" / "tf_quant"
    build_sample(samples, "tf_quant", out, ranges=folder / "ranges.txt", obfuscate=key)
    assert_agree(out / "model.pb", folder / "mace_cpu_uint8.pb", ("framework_type", "data_format"), rtol=0)
    assert sample_error(folder, out / "model.pb") * np.load(folder / "expected.npy").max() < 1.5 * UINT8_ERROR
    assert streampack.verify(out, folder / "model.pb", ranges=folder / "ranges.txt").ok
    assert "--ranges" in streampack.verify(out, folder / "model.pb").problems[0]


def test_ranges_as_people_save_them(samples, tmp_path):
    clean = samples / "mace" / "tf_quant" / "ranges.txt"
    lines = [f" {line.replace(':0@@', ' @@ ').replace(',', ', ')}" for line in clean.read_text().splitlines()]
    (tmp_path / "odd.txt").write_bytes(("\ufeff" + "\r\n\r\n".join([*lines, "Relu6@@1,2"])).encode())
    for ranges in (clean, tmp_path / "odd.txt"):
        build_sample(samples, "tf_quant", tmp_path / ranges.stem, ranges=ranges)
    assert files(tmp_path / "odd") == files(tmp_path / "ranges")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\na 1,2", "line 2"),
        (b"a@@2,1", "line 1"),
        (b"a@@nan,1", "line 1"),
        (b"\xff\xfe", "UTF-8"),
        (b"", "'BiasAdd', 'Add'"),
    ],
)
def test_bad_ranges(samples, tmp_path, out, text, cause):
    (tmp_path / "ranges.txt").write_bytes(text)
    with pytest.raises(streampack.StreampackError, match=cause):
        build_sample(samples, "tf_quant", out, ranges=tmp_path / "ranges.txt")
    assert not list(out.glob("*.data"))


def test_a_changed_range_is_noticed(samples, tmp_path, out):
    text, ranges = (samples / "mace" / "tf_quant" / "ranges.txt").read_text(), tmp_path / "ranges.txt"
    for limit in ("7.48", "9.99"):
        ranges.write_text(text.replace("7.48", limit))
        build_sample(samples, "tf_quant", out, ranges=ranges, incremental=True)
    (total,) = (op for op in load(out / "model.pb")[0].op if op.type == "Eltwise")
    assert total.quantize_info[0].maxval == pytest.approx(9.99, abs=0.05)


@pytest.mark.parametrize("runtime", ["cpu", "dsp"])
def test_ranges_from_fake_quant_nodes(tmp_path, out, runtime):
    fake = tf.quantization.fake_quant_with_min_max_args

    def function(x):
        y = tf.nn.conv2d(fake(x, -4, 4), fake(random(1, 3, 3, 4, 40) / 6, -0.6, 0.6), 1, "SAME") + random(
            2, 40
        )
        y = tf.reshape(fake(tf.nn.relu(y), 0, 5), (1, -1))
        return fake(y @ fake(random(3, 1200, 7) / 30, -0.1, 0.1), -4, 4)

    feeds, expected = freeze(tmp_path / "model.pb", function, [random(0, 1, 5, 6, 4)])
    streampack.build(tmp_path / "model.pb", out, target="mace", dtype="uint8", runtime=runtime)
    found = (evaluate if runtime == "cpu" else hexagon_evaluator.evaluate)(out / "model.pb", feeds)
    assert error(*found, *expected) < 0.03
    assert len(load(out / "model.pb")[0].op) == 4 + (runtime == "dsp")


FAKE = tf.quantization.fake_quant_with_min_max_args


@pytest.mark.parametrize("runtime", ["cpu", "dsp"])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: FAKE(tf.nn.avg_pool(y, 2, 2, "VALID"), 0, 3),
        lambda y: FAKE(tf.tanh(y), 0, 1),
        lambda y: FAKE(FAKE(y, 0, 2), -2.5, 2.5),
        lambda y: FAKE(FAKE(y, 0, 2) + FAKE(y, -1, 1), -1, 3),
        lambda y: FAKE(tf.concat([y, y], 3), 0, 2),
    ],
)
def test_a_fake_quantization_clips_wherever_it_stands(tmp_path, out, function, runtime):
    def graph(x):
        return function(FAKE(tf.nn.conv2d(FAKE(x, -4, 4), random(1, 3, 3, 4, 8) / 6, 1, "SAME"), -4, 4))

    feeds, expected = freeze(tmp_path / "model.pb", graph, [random(0, 1, 6, 6, 4)])
    streampack.build(tmp_path / "model.pb", out, target="mace", dtype="uint8", runtime=runtime)
    found = (evaluate if runtime == "cpu" else hexagon_evaluator.evaluate)(out / "model.pb", feeds)
    assert error(*found, *expected) < 0.06


def test_a_quantize_linear_without_a_zero_point_has_the_range_of_its_output_type(tmp_path, out):
    def faked(x, y):
        return [
            helper.make_node("QuantizeLinear", [x, "scale"], [f"{y}_codes"], output_dtype=TensorProto.INT8),
            helper.make_node("DequantizeLinear", [f"{y}_codes", "scale"], [y]),
        ]

    nodes = [*faked("x", "a"), helper.make_node("Conv", ["a", "w"], ["b"]), *faked("b", "y")]
    weights = {"w": random(1, 8, 4, 3, 3) / 6, "scale": np.float32(1 / 32)}
    model = make_model(nodes, weights, [value("x", [1, 4, 6, 6])], opset=21, ir_version=10)
    source, x = save_model(tmp_path / "m.onnx", model), random(0, 1, 4, 6, 6)
    streampack.build(source, out, target="mace", dtype="uint8")
    (found,) = evaluate(out / "model.pb", {"x": x.transpose(0, 2, 3, 1)})
    assert error(found.transpose(0, 3, 1, 2), *run(source, x=x)) < 0.06


def test_a_mean_in_bf16_is_a_pooling(samples, out):
    build_sample(samples, "tf_cnn", out, dtype="bf16")
    assert "Reduce" not in streampack.inspect(out).ops
    assert (
        "far off"
        in streampack.build(samples / "mace/tf_cnn/mace_cpu.pb", out, target="mace", dtype="bf16").notes[0]
    )


def quantized_constant(array):
    return tuple(map(tf.constant, tf_quantized(array), (tf.quint8, tf.float32, tf.float32)))


def tf_quantized(array):
    limit = np.abs(array).max()
    return np.rint(array / limit * 127 + 128).astype(np.uint8), -limit * np.float32(128 / 127), limit


def quantized_by_tensorflow(x, ends_in_floats):
    def narrowed(y, low, high):
        limits = ops.RequantizationRange(input=y, input_min=low, input_max=high)
        return tf.raw_ops.Requantize(
            input=y,
            input_min=low,
            input_max=high,
            requested_output_min=limits[0],
            requested_output_max=limits[1],
            out_type=tf.quint8,
        )

    limits = -4.0, 4.0
    if not ends_in_floats:
        flat = tf.reshape(x, [-1])
        limits = tf.reduce_min(flat, [0]), tf.reduce_max(flat, [0])
    y, low, high = tf.quantization.quantize(x, *limits, tf.quint8, mode="MIN_FIRST")
    w, *limits = quantized_constant(random(1, 3, 3, 4, 6))
    y, low, high = narrowed(
        *ops.QuantizedConv2D(
            input=y,
            filter=w,
            min_input=low,
            max_input=high,
            min_filter=limits[0],
            max_filter=limits[1],
            strides=[1, 2, 2, 1],
            padding="SAME",
        )
    )
    y, low, high = ops.QuantizedRelu6(features=y, min_features=low, max_features=high)
    y, low, high = ops.QuantizedMaxPool(
        input=y, min_input=low, max_input=high, ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding="VALID"
    )
    y, low, high = ops.QuantizedReshape(tensor=y, shape=[1, -1], input_min=low, input_max=high)
    w, *limits = quantized_constant(random(2, 36, 5) / 30)
    y = narrowed(*ops.QuantizedMatMul(a=y, b=w, min_a=low, max_a=high, min_b=limits[0], max_b=limits[1]))
    y = tf.quantization.dequantize(*y, mode="MIN_FIRST")
    return tf.nn.softmax(y) if ends_in_floats else y


@pytest.mark.parametrize("ends_in_floats", [False, True])
def test_a_graph_that_tensorflow_has_quantized(tmp_path, out, ends_in_floats):
    feeds, expected = freeze(
        tmp_path / "model.pb", lambda x: quantized_by_tensorflow(x, ends_in_floats), [random(0, 1, 6, 8, 4)]
    )
    report = streampack.build(tmp_path / "model.pb", out, target="mace", runtime="dsp")
    assert error(*hexagon_evaluator.evaluate(out / "model.pb", feeds), *expected) < 0.03
    first, *_, last = (op.type for op in load(out / "model.pb")[0].op)
    assert (first, last) == (
        ("INPUT", "OUTPUT") if ends_in_floats else ("QuantizeINPUT_f_to_8", "DequantizeOUTPUT_8tof")
    )
    assert bool(report.notes) == ends_in_floats


def test_all_faults_are_reported_at_once(tmp_path, out):
    def function(x):
        doubled = tf.nn.depthwise_conv2d(
            tf.math.erf(x, "first"), random(1, 3, 3, 4, 2), [1] * 4, "SAME", name="second"
        )
        return tf.pad(doubled, [(0, 0)] * 3 + [(1, 1)], name="third")

    freeze(tmp_path / "model.pb", function, [random(0, 1, 5, 6, 4)])
    with pytest.raises(
        ConversionError,
        match=r"run DepthwiseConv2dNative at 'second'.*Erf at 'first'.*Pad at .*--output-node",
    ):
        streampack.build(tmp_path / "model.pb", out, target="mace", runtime="gpu")
    assert not list(out.glob("*.data"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"runtime": "gpu", "dtype": "bf16"}, "f32 or f16 only"),
        ({"runtime": "dsp", "dtype": "f16"}, "exclude --dtype f16"),
        ({"runtime": "gpu", "rule": "w1=f16"}, "only on the cpu"),
        ({"rule": "w1=bf16"}, "only mixes f32 and f16"),
        ({"align": 2}, "--align 4"),
        ({"weights_only": True}, "drops the graph"),
        ({"target": "onnx", "runtime": "gpu"}, "does not use --runtime"),
    ],
)
def test_options_that_mace_would_get_wrong(samples, out, options, cause):
    with pytest.raises(UsageError, match=cause):
        build_sample(samples, "onnx_cnn", out, **options)


def test_a_rule_keeps_a_tensor_in_floats(samples, out):
    folder = build_sample(
        samples, "onnx_cnn", out, dtype="f16", rule=["*=f16", "w1=keep"], net_arg=["n=3", "s=3e1", "f=0.5"]
    )
    net, stored = load(out / "model.pb")
    assert [name for name, array in stored.items() if array.dtype != np.float16] == ["w1"]
    assert arguments(net).items() >= {"n": 3, "s": "3e1", "f": 0.5}.items()
    assert sample_error(folder, out / "model.pb") < 1e-3


def save_mlp(path, weights):
    return save_model(path, mlp(weights, inputs=[value("x", ["batch", 64])]))


def test_an_incremental_rebuild_keeps_the_data_files_name_working(tmp_path, out):
    weights, x = {f"w{index}": random(index, 64, 64) / 8 for index in range(4)}, random(9, 1, 64)
    for turn in range(3):
        weights["w2"] = random(20 + turn, 64, 64)
        source = save_mlp(tmp_path / "m.onnx", weights)
        report = streampack.build(source, out, target="mace", incremental=True, text_dump=True)
        assert report.converted == (1 if turn else 4)
        assert error(*evaluate(out / "model.pb", {"x": x}), *run(source, x=x)) < 1e-5
    streampack.compact(out)
    assert error(*evaluate(out / "model.pb", {"x": x}), *run(source, x=x)) < 1e-5
    assert f"offset: {load(out / 'model.pb')[0].tensors[2].offset}\n" in (out / "model.pb_txt").read_text()
    assert cli("verify", out).returncode == 0
    streampack.build(source, out, target="pack")
    assert not [*out.glob("model.pb*"), *out.glob("model.data")]


def test_dead_bytes_never_pass_the_limit(tmp_path, out, monkeypatch):
    monkeypatch.setattr(MaceWriter, "MAX_DATA_BYTES", limit := 70_000)
    for turn in range(5):
        source = save_mlp(tmp_path / "m.onnx", {"a": random(0, 64, 64), "b": random(turn + 1, 64, 64)})
        streampack.build(source, out, target="mace", incremental=True, no_compact=True)
        (net,) = MultiNet.FromString((out / "model.pb").read_bytes()).net_def
        assert net.data_size <= (out / "model.data").stat().st_size <= limit
