"""Barracuda's .nn files: its own as a source, and ours from whole models."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from barracuda_evaluator import evaluate, load, run_as_source
from frozen import freeze, freeze_keras
from mace_evaluator import error
from onnx import TensorProto, helper
from support import cli, make_model, mlp, random, run, save_model, stored, value

import streampack
from streampack import ConversionError, SourceError, UsageError
from streampack.formats.barracuda.schema import TYPES

pytestmark = pytest.mark.tensorflow

ONNX_SAMPLES = [
    "mlp",
    "cnn",
    "cnn_nonsquare",
    "rank3",
    "decoder",
    "policy_continuous",
    "policy_discrete",
    "policy_lstm",
]


def converted(source, out, **options):
    streampack.build(source, out, target="barracuda", **options)
    return out / "model.nn"


def test_old_files_become_what_barracudas_writer_makes_of_them(samples, out):
    paths = sorted((samples / "barracuda").glob("*.v16.nn"))
    assert len(paths) == 9
    for path in paths:
        assert (
            converted(path, out).read_bytes() == path.with_name(path.name.replace("v16", "v20")).read_bytes()
        ), path
        assert streampack.verify(out, path).ok


def test_files_of_version_20_round_trip(samples, out):
    for path in sorted((samples / "barracuda").glob("*.v20.nn")):
        assert converted(path, out).read_bytes() == path.read_bytes(), path
    assert streampack.diff(path, out).equal


@pytest.mark.parametrize("version", [17, 18, 19])
def test_the_versions_between(samples, out, version):
    folder = samples / "barracuda"
    assert (
        converted(folder / f"Basic.v{version}.nn", out).read_bytes() == (folder / "Basic.v20.nn").read_bytes()
    )
    assert streampack.diff(folder / f"Basic.v{version}.nn", folder / "Basic.v16.nn").equal


def test_narrowing_inspecting_and_exporting(samples, tmp_path, out):
    folder = samples / "barracuda"
    assert (
        converted(folder / "Basic.v16.nn", out, dtype="f16").read_bytes()
        == (folder / "Basic.half.v20.nn").read_bytes()
    )
    assert all(word in cli("inspect", out).stdout for word in ("vector_observation", "Dense", "float16"))
    streampack.build(folder / "mlp.v20.nn", tmp_path / "weights", target="safetensors")
    matrices = [
        onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(folder / "mlp.onnx").graph.initializer
    ]
    exported = [np.frombuffer(content, np.float32) for _, _, content in stored(tmp_path / "weights").values()]
    assert all(any(np.array_equal(np.sort(x, None), np.sort(y)) for y in exported) for x in matrices[:2])
    with pytest.raises(UsageError, match="only goes to --target barracuda"):
        streampack.build(folder / "mlp.v20.nn", out, target="onnx")


def parts(archive, prefix):
    return {name.removeprefix(prefix): array for name, array in archive.items() if name.startswith(prefix)}


def assert_reproduces(path, archive):
    found = evaluate(path, parts(archive, "nn_in."))
    for name, expected in parts(archive, "nn_out.").items():
        assert error(found[name][0, 0, :, 0, 0], expected) < 1e-5, (path, name)


def test_the_evaluator_reproduces_barracudas_results(samples):
    archives = sorted((samples / "barracuda").glob("*.io.npz"))
    assert len(archives) == 11
    for path in archives:
        assert_reproduces(path.with_name(path.name.replace("io.npz", "v20.nn")), np.load(path))


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize("name", ONNX_SAMPLES)
def test_onnx_samples_match_onnx_runtime(samples, out, name, key):
    source, theirs = (samples / "barracuda" / f"{name}.{suffix}" for suffix in ("onnx", "v20.nn"))
    graph, path = onnx.load(source).graph, converted(source, out, obfuscate=key)
    shapes = {
        info.name: [axis.dim_value or 3 for axis in info.type.tensor_type.shape.dim] for info in graph.input
    }
    feeds = {name: random(1, *shape) for name, shape in shapes.items()}
    if "action_masks" in feeds:  # one allowed action leaves nothing to chance
        feeds["action_masks"] = np.eye(*shapes["action_masks"], dtype=np.float32)
    expected = run(source, **feeds)
    for info, *pair in zip(graph.output, run_as_source(path, feeds, expected, True), expected, strict=True):
        assert error(*pair) < 1e-5 or info.name == "continuous_actions", info.name
    if name != "policy_lstm":
        assert_reproduces(path, np.load(source.with_suffix(".io.npz")))
    ours, theirs = load(path)[0], load(theirs)[0]
    assert (ours.outputs, ours.origin, len(ours.memories)) == (
        theirs.outputs,
        theirs.origin,
        len(theirs.memories),
    )
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize(("dtype", "tolerance"), [("keep", 1e-4), ("f16", 5e-3)])
@pytest.mark.parametrize("name", ["cifar10_cnn", "kws_ds_cnn", "espcn_x2", "lstm_unrolled"])
def test_tensorflow_samples(samples, out, name, dtype, tolerance):
    folder = samples / "graphdef" / name
    case = json.loads((folder / "case.json").read_text())
    inputs = [f"{given['node']}={','.join(map(str, given['shape']))}" for given in case["inputs"]]
    path = converted(
        folder / case["model"],
        out,
        input_node=inputs,
        output_node=[given["node"] for given in case["outputs"]],
        dtype=dtype,
    )
    feeds = {given["node"]: np.load(folder / given["file"]) for given in case["inputs"]}
    expected = [np.load(folder / given["file"]) for given in case["outputs"]]
    assert max(map(error, run_as_source(path, feeds, expected, False), expected)) < tolerance


def test_mobilenet_v2_takes_any_batch(tmp_path, out):
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classifier_activation=None)
    feeds, expected = freeze_keras(tmp_path, model, [random(0, 3, 32, 32, 3)], None)
    assert (
        error(*run_as_source(converted(tmp_path / "model.pb", out), feeds, expected, False), *expected) < 1e-4
    )
    assert not streampack.inspect(out).ops.keys() & {"Activation", "ScaleBias", "Transpose"}


def test_a_tensorflow_policy_keeps_its_constants_and_draws_for_each_agent(tmp_path, out):
    def policy(x):
        tf.constant(2, name="version_number")
        return x + tf.random.normal(tf.shape(x))

    freeze(tmp_path / "model.pb", policy, [random(0, 1, 4)], [[None, 4]])
    network, weights = load(path := converted(tmp_path / "model.pb", out, obfuscate="key"))
    (dataset,) = (
        found for layer in network.layers for found in layer.datasets if found.name == "version_number"
    )
    assert (weights[dataset.tensor].item(), network.outputs, network.warnings) == (2, ["y0"], [])
    assert len(np.unique(evaluate(path, {"x0": np.zeros((5, 4))})["y0"])) == 20


def test_a_graph_that_depends_on_the_batch_size_says_so(tmp_path, out):
    freeze(
        tmp_path / "model.pb",
        lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
        [random(0, 1, 4)],
        [[None, 4]],
    )
    report = streampack.build(tmp_path / "model.pb", out, target="barracuda", obfuscate="key")
    network, _ = load(out / "model.nn")
    assert network.warnings[0].value in report.notes[0]
    assert network.inputs[0].shape == [1, 1, 1, 4]


@pytest.mark.parametrize("length", range(16))
def test_the_weights_start_after_1_to_16_zeros(tmp_path, out, length):
    model, weight = mlp({"w": (weight := random(0, 4, 4))}, inputs=[value("x", [1, 4])]), weight.tobytes()
    model.graph.input[0].name = model.graph.node[0].input[0] = "é"
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "w" * (length + 1)
    helper.set_model_props(model, {"é層": "😀"})
    content = converted(save_model(tmp_path / "m.onnx", model), out).read_bytes()
    start = content.index(weight)
    # The last field is a length of 4, and the type of the weights is 0.
    assert (start % 16, 1 <= start - len(content[:start].rstrip(b"\0")) - 7 <= 16) == (0, True)
    assert content.endswith("\x02\0\0\0é層\x02\0\0\0😀".encode())


def test_all_faults_are_reported_at_once(tmp_path, out):
    def function(x):
        return tf.cumsum(
            tf.nn.conv2d_transpose(x, random(1, 3, 3, 2, 4), [1, 10, 18, 2], (2, 3), name="a"), 1, name="b"
        )

    freeze(tmp_path / "model.pb", function, [random(0, 1, 5, 6, 4)])
    with pytest.raises(ConversionError, match=r"run Conv2DBackpropInput at 'a' \(.*strides.*Cumsum at 'b'"):
        converted(tmp_path / "model.pb", out)
    assert not list(out.glob("*.data"))


def test_halves_leave_scalars_exact_and_results_in_floats(tmp_path, out):
    def function(x, ids):
        rows = tf.gather(random(1, 5, 4), ids - 30519)
        return tf.math.log(tf.nn.relu(x) + 1e-10) + (random(2, 4) - x) * rows - 1e8 * tf.zeros_like(x)

    arrays = [random(0, 2, 4), np.int32([30521, 30523])]
    feeds, expected = freeze(tmp_path / "model.pb", function, arrays, [[None, 4], [None]])
    network, _ = load(path := converted(tmp_path / "model.pb", out, dtype="f16"))
    assert error(*run_as_source(path, feeds, expected, False), *expected) < 1e-3
    halves = {layer.name for layer in network.layers if layer.type == TYPES["Load"]}
    assert [layer.type for layer in network.layers if halves & {*layer.inputs[:1]}] == [TYPES["Gather"]]


def test_constants_are_folded_by_their_own_opset(tmp_path, out):
    nodes = [
        helper.make_node("Unsqueeze", ["w"], ["a"], axes=[0]),
        helper.make_node("Clip", ["a"], ["b"], min=-1.0, max=1.0),
        helper.make_node("Softmax", ["b"], ["c"]),
        helper.make_node("Add", ["x", "c"], ["y"]),
    ]
    model, x = make_model(nodes, {"w": random(0, 3, 4)}, [value("x", [2, 3, 4])], opset=9), random(1, 2, 3, 4)
    expected = run(source := save_model(tmp_path / "m.onnx", model), x=x)
    assert error(*run_as_source(converted(source, out), {"x": x}, expected, True), *expected) < 1e-6


def test_halves_must_hold_the_indexes(tmp_path, out):
    model = make_model(
        [helper.make_node("Gather", ["x", "at"], ["y"], axis=1)], {"at": [0, 2049]}, [value("x", [1, 3000])]
    )
    with pytest.raises(ConversionError, match="cannot hold the indexes"):
        converted(save_model(tmp_path / "m.onnx", model), out, dtype="f16")


def test_the_size_limit_is_checked_before_any_weight_is_written(tmp_path, out):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1 << 15, 1 << 14], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(2 << 30)
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], [weight], [value("x", [1, 1 << 15])])
    for target in ("barracuda", "mace"):
        with pytest.raises(ConversionError, match="less than 2 GiB"):
            streampack.build(save_model(tmp_path / "m.onnx", model), out, target=target)
    assert not list(out.glob("*.data"))


def test_a_rebuild_converts_one_tensor_and_gives_the_file_of_a_clean_build(tmp_path, out):
    weights = {f"w{index}": random(index, 64, 64) for index in range(4)}
    for seed in (8, 9):
        source = save_model(
            tmp_path / "m.onnx", mlp(weights | {"w2": random(seed, 64, 64)}, inputs=[value("x", ["n", 64])])
        )
        report = streampack.build(source, out, target="barracuda", dtype="f16", incremental=True)
    assert report.converted == 1
    assert (out / "model.nn").read_bytes() == converted(source, tmp_path / "clean", dtype="f16").read_bytes()


def test_damage_gives_only_our_errors(samples, tmp_path, out):
    content, generator = (samples / "barracuda" / "Basic.v20.nn").read_bytes(), np.random.default_rng(0)
    for length in (9, 100, 3000, len(content) - 40, len(content) - 10):
        (tmp_path / "m.nn").write_bytes(content[:length])
        with pytest.raises(SourceError, match="not a valid Barracuda model"):
            streampack.inspect(tmp_path / "m.nn")
    refused = 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[generator.integers(3000)] = generator.integers(256)
        (tmp_path / "m.nn").write_bytes(damaged)
        try:
            converted(tmp_path / "m.nn", out, dtype="f16", obfuscate="key")
        except streampack.StreampackError:
            refused += 1
    assert refused > 30
