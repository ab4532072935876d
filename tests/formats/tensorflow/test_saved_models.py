"""SavedModels that Keras and TensorFlow write, compared with what their signatures compute."""

import re
import shlex
import subprocess
import sys

import barracuda_evaluator
import keras
import mace_evaluator
import numpy as np
import pytest
import tensorflow as tf
from frozen import assert_matches, v1
from saved_models import assert_agrees, computed, export_keras, save_function
from servers import Server
from support import ROOT, cli, contents, flip_byte, random, run, stored
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from watcher import Watching

import streampack
from streampack import ConversionError, SourceError, StreampackError, UsageError

pytestmark = pytest.mark.tensorflow

layers = keras.layers
X, ROWS = random(0, 3, 40), tf.TensorSpec([None, 40])
WEIGHTS = {"w": random(1, 40, 40), "v": random(2, 40, 40), "b": random(3, 40)}
DATA = "variables/variables.data-00000-of-00001"


def two_layers(x, w, v, b):
    return tf.nn.relu(x @ w + b) @ v


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


def check(saved, out, *cases, tolerance=1e-5, **options):
    report = streampack.build(saved, out, target="onnx", **options)
    assert_agrees(out, computed(saved, *cases), tolerance)
    return report


def test_mobilenet_v3_reaches_every_runtime(saved, tmp_path):
    model = keras.applications.MobileNetV3Small((96, 96, 3), weights=None, classifier_activation=None)
    runs = computed(export_keras(saved, model), [random(0, 1, 96, 96, 3) * 60 + 128])
    for target in ("onnx", "mace", "barracuda"):
        streampack.build(saved, tmp_path / target, target=target)
    assert_agrees(tmp_path / "onnx", runs, 1e-4)
    feeds, expected = runs[0][0], runs[0][1]["output_0"]
    assert mace_evaluator.error(*mace_evaluator.evaluate(tmp_path / "mace/model.pb", feeds), expected) < 1e-4
    (found,) = barracuda_evaluator.run_as_source(tmp_path / "barracuda/model.nn", feeds, [expected], False)
    assert mace_evaluator.error(found, expected) < 1e-4


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(40, dropout=0.1),
        lambda: layers.Bidirectional(layers.GRU(20, return_sequences=True)),
        lambda: layers.SimpleRNN(9, go_backwards=True, return_state=True, return_sequences=True),
    ],
    ids=["LSTM", "bidirectional GRU", "SimpleRNN"],
)
def test_recurrent_layers_take_any_batch_and_length(saved, out, make):
    x = keras.Input((None, 30))
    export_keras(saved, keras.Model(x, make()(x)))
    check(saved, out, [random(0, 2, 7, 30)], [random(1, 3, 1, 30)], [random(2, 1, 200, 30)])
    assert streampack.verify(out, source=saved).ok


def test_masked_sequences(saved, out):
    stack = [layers.Embedding(50, 30, mask_zero=True), layers.LSTM(20, return_sequences=True), layers.GRU(5)]
    export_keras(saved, keras.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    check(saved, out, [np.int32([[3, 4, 5, 0, 0], [1, 2, 3, 4, 5], [0, 0, 7, 0, 9]])])


def test_a_transformer_block(saved, out):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(100, 48, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(3, 16)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(48)(layers.Dense(96, "gelu")(layers.Dropout(0.1)(x))))
    export_keras(saved, keras.Model(tokens, x))
    check(saved, out, [np.int32([[5, 9, 99, 1, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7]])], [np.int32([[8, 9]])])


def test_a_function_with_a_loop_and_a_condition(saved, out):
    def function(x, turns, w, v, b):
        history = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for turn in tf.range(turns):
            x = tf.tanh(x @ w / 6) - tf.abs(b) if tf.reduce_sum(x) > 0 else x / 2 + 1
            history = history.write(turn, x)
        return x, history.stack()

    save_function(saved, function, ROWS, tf.TensorSpec([], tf.int32), **WEIGHTS)
    check(saved, out, [X, np.int32(7)], [-X[:1], np.int32(1)])
    assert streampack.inspect(out).ops.keys() >= {"Loop", "If"}


@pytest.mark.parametrize("is_resource", [False, True])
def test_tensorflow_1_with_partitioned_variables(saved, out, is_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 40])
        parts = v1.fixed_size_partitioner(3)
        w = v1.get_variable("w", [40, 40], partitioner=parts, use_resource=is_resource)
        inner = tf.nn.relu(x)
        y = inner @ w + v1.get_variable("b", [40], use_resource=is_resource)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(saved), {"rows": inner}, {"scores": y})
        expected = session.run([y], {inner: X})
    streampack.build(saved, out, target="onnx")
    assert_matches(out, {"rows": X}, expected)
    assert stored(out).keys() == {"w/part_0", "w/part_1", "w/part_2", "b"}


def test_variables_that_are_cut_across_shards(saved, out):
    module = save_function(saved, two_layers, ROWS, **WEIGHTS)
    policy = tf.train.experimental.MaxShardSizePolicy(2000)
    tf.saved_model.save(
        module, str(saved), module.serve, tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    )
    check(saved, out, [X])
    assert len({info.file for info in streampack.inspect(saved).tensors}) > 1


def test_weights_only_gives_the_variables_by_name(saved, out):
    save_function(
        saved, lambda x, w, v, b: tf.math.lgamma(tf.reshape(two_layers(x, w, v, b), [-1])), ROWS, **WEIGHTS
    )
    streampack.build(saved, out, target="safetensors")
    assert stored(out) == contents(WEIGHTS)


def test_constants_beside_the_variables(saved, out):
    captured = tf.constant(random(7, 40, 40))
    save_function(saved, lambda x: x @ captured @ random(8, 40, 50) + random(9, 50), ROWS)
    check(saved, out, [X])
    save_function(saved, lambda x: x @ captured @ random(8, 40, 50) + random(10, 50), ROWS)
    assert not streampack.verify(out, source=saved).ok
    assert check(saved, out, [X], incremental=True).converted == 1


@pytest.mark.parametrize("dtype", ["keep", "f16"])
def test_retraining_one_variable_converts_one(saved, out, tmp_path, dtype):
    options = {"dtype": dtype, "incremental": True, "tolerance": 3e-3}
    module = save_function(saved, two_layers, ROWS, **WEIGHTS)
    assert check(saved, out, [X], **options).converted == 3
    module.weights["v"].assign(random(9, 40, 40))
    tf.saved_model.save(module, str(saved), module.serve)
    report = check(saved, out, [X], **options)
    assert (report.converted, [change.name for change in report.difference.changed]) == (1, ["v"])
    streampack.build(saved, tmp_path / "fresh", target="onnx", dtype=dtype)
    assert stored(out) == stored(tmp_path / "fresh")


def test_watch_mode_follows_each_export(saved, out):
    module = save_function(saved, two_layers, ROWS, **WEIGHTS)
    with Watching(saved, "-o", out, "--target", "onnx", "--quiet-period", "0.1") as watcher:
        assert watcher.report()["converted"] == 3
        for seed, name in enumerate("wv"):
            module.weights[name].assign(random(9 + seed, 40, 40))
            tf.saved_model.save(module, str(saved), module.serve)
            while not (report := watcher.report())["converted"]:
                pass
            assert report["converted"] == 1
            assert_matches(out, {"x0": X}, module.serve(X))


def test_a_build_with_nothing_to_do_imports_nothing_heavy(saved, out):
    save_function(saved, two_layers, ROWS, **WEIGHTS)
    build = f"import streampack, sys; streampack.build({str(saved)!r}, {str(out)!r}, incremental=True); "
    listing = "print(*{name.partition('.')[0] for name in sys.modules})"
    first, second = (
        set(subprocess.check_output([sys.executable, "-c", build + listing], text=True).split())
        for _ in range(2)
    )
    assert "numpy" in first and "tensorflow" not in first
    assert not second & {"numpy", "xxhash", "jinja2", "google_crc32c", "onnx"}


def save_signatures(path, *names):
    module = tf.Module()
    module.w, module.v = tf.Variable(WEIGHTS["w"], name="w"), tf.Variable(WEIGHTS["v"], name="v")
    spec = [tf.TensorSpec([None, 40], name="rows"), tf.TensorSpec([], name="unread")]
    functions = (
        tf.function(lambda rows, unread: {"code": rows @ module.w}, input_signature=spec),
        tf.function(lambda rows, unread: {"text": rows @ module.v, "more": rows}, input_signature=spec),
    )
    tf.saved_model.save(module, str(path), dict(zip(names, functions, strict=False)))


def test_choosing_a_signature(saved, out):
    save_signatures(saved, "serving_default", "decode")
    (note,) = check(saved, out, [X, np.float32(0)], incremental=True).notes
    assert "'serving_default'; --signature chooses 'decode'" in note
    assert (
        cli(
            "build", saved, "-o", out, "--target", "onnx", "--signature", "decode", "--incremental"
        ).returncode
        == 0
    )
    assert_agrees(out, computed(saved, [X, np.float32(0)], signature="decode"))
    assert stored(out).keys() == {"v"}
    assert cli("inspect", saved, "--signature", "decode").stdout.count("[40, 40]") == 1
    assert [info.name for info in streampack.inspect(saved, signature="decode").tensors] == ["v"]
    assert streampack.verify(out, source=saved).ok
    ran = streampack.verify(out, source=saved, run=True)
    assert ran.ok and {output.name: output.differing for output in ran.outputs} == {"more": 0, "text": 0}
    assert cli("diff", saved, out).returncode == 0
    with pytest.raises(UsageError, match=r"no signature 'decoder'.*did you mean 'decode'"):
        streampack.build(saved, out, signature="decoder")


@pytest.mark.parametrize(
    ("names", "message"),
    [((), "no signature; pass signatures="), (("a", "b"), "'a', 'b'; choose one with --signature")],
)
def test_without_a_default_signature_there_are_only_weights(saved, out, names, message):
    save_signatures(saved, *names)
    with pytest.raises(ConversionError, match=message):
        streampack.build(saved, out, target="onnx")
    streampack.build(saved, out, weights_only=True)
    assert stored(out) == contents({name: WEIGHTS[name] for name in "wv"})


def test_the_signatures_names_fix_shapes_and_cut_the_graph(saved, out):
    save_signatures(saved, "encode", "decode")
    streampack.build(
        saved, out, target="onnx", signature="decode", input_node="rows=3,40", output_node="text"
    )
    found = streampack.inspect(out)
    assert [(end.name, end.shape) for end in (*found.inputs, *found.outputs)] == [
        ("rows", [3, 40]),
        ("text", [3, 40]),
    ]
    assert_matches(out, {"rows": X}, [X @ WEIGHTS["v"]])


def test_cutting_at_an_op_with_several_outputs(saved, out):
    def function(x):
        q, r = tf.linalg.qr(x)
        return q - 2 * r

    save_function(saved, function, tf.TensorSpec([40, 40]))
    node = "PartitionedCall/PartitionedCall/Qr"
    with pytest.raises(ConversionError, match=f"Qr at '{node}:q', '{node}:r'"):
        streampack.build(saved, out, target="onnx", input_node=f"{node}=40,40")
    streampack.build(saved, out, target="onnx", input_node=[f"{node}:q=40,40", f"{node}:r=40,40"])
    q, r = WEIGHTS["w"], WEIGHTS["v"]
    assert_matches(out, {f"{node}:q": q, f"{node}:r": r}, [q - 2 * r])


def test_cutting_at_a_name_that_a_message_has_shortened(saved, out):
    def function(x):
        with tf.name_scope("block" * 20):
            return tf.abs(tf.math.lgamma(tf.abs(x))) + 1

    save_function(saved, function, ROWS)
    with pytest.raises(ConversionError) as error:
        streampack.build(saved, out, target="onnx")
    (name,) = re.findall(r"'(\S+\.\.\.\S+)'", str(error.value))
    streampack.build(saved, out, target="onnx", input_node=f"{name}=3,40")
    assert_matches(out, {name: X}, [abs(X) + 1])
    with pytest.raises(UsageError, match="fits several nodes"):
        streampack.build(saved, out, target="onnx", output_node="Partitioned...")


def test_outputs_are_in_the_order_of_their_numbers(saved, out):
    save_function(saved, lambda x: [x + index for index in range(12)], tf.TensorSpec([]))
    streampack.build(saved, out, target="onnx")
    assert run(out / "model.onnx", x0=np.zeros((), "f4")) == list(range(12))


def test_an_output_with_the_name_of_an_input(saved, out):
    module = tf.Module()
    module.serve = tf.function(lambda x: {"x": x + 1}, input_signature=[tf.TensorSpec([3, 40], name="x")])
    tf.saved_model.save(module, str(saved), module.serve)
    streampack.build(saved, out, target="onnx")
    assert [end.name for end in streampack.inspect(out).outputs] == ["x#2"]
    assert_matches(out, {"x": X}, [X + 1])


def changing_before(x, w, v, b):
    b.assign_add(x[0])
    return x + b


def changing_in_a_loop(x, w, v, b):
    for row in x:
        if row[0] > 0:
            b.scatter_nd_update([[0]], row[:1])
    return x @ w + b


def changing_in_a_case(x, w, v, b):
    def clear():
        b.assign(x[0] * 0)

    tf.switch_case(tf.shape(x)[0], [lambda: None, clear])
    return x + b


def changing_for_a_dataset(x, w, v, b):
    for row in tf.data.Dataset.from_tensor_slices(x):
        b.assign_add(row)
    return x + b


@pytest.mark.parametrize(
    "function", [changing_before, changing_in_a_loop, changing_in_a_case, changing_for_a_dataset]
)
def test_state_is_refused_if_an_output_reads_it(saved, out, function):
    save_function(saved, lambda x, w, v, b: (function(x, w, v, b), x @ v), ROWS, **WEIGHTS)
    with pytest.raises(ConversionError, match="depend on 'b', which the signature changes"):
        streampack.build(saved, out, target="onnx")
    streampack.build(saved, out, target="onnx", output_node="output_1")
    assert_matches(out, {"x0": X}, [X @ WEIGHTS["v"]])


def test_a_fixed_input_turns_the_writes_of_training_off(saved, out):
    model = keras.Sequential([keras.Input((40,)), layers.BatchNormalization(), layers.Dropout(0.5)])
    model(X, training=True)
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = tf.function(
        lambda x, training: tf.cond(training, lambda: model(x, training=True), lambda: model(x)),
        input_signature=[ROWS, tf.TensorSpec([], tf.bool)],
    )
    tf.saved_model.save(module, str(saved), module.serve)
    for fixed in ([], ["training=true"]):
        with pytest.raises(ConversionError, match="keeps no state"):
            streampack.build(saved, out, target="onnx", input_node=fixed)
    streampack.build(saved, out, target="onnx", input_node="training=false")
    assert_matches(out, {"x": X}, [model(X)])


def test_a_random_layer_that_stays_on_is_named_as_the_cause(saved, out):
    export_keras(saved, keras.Sequential([keras.Input((4, 4, 3)), layers.RandomFlip()]))
    with pytest.raises(ConversionError, match="without the random layers"):
        streampack.build(saved, out, target="onnx")


def test_a_stateful_keras_layer_is_refused(saved, out):
    export_keras(saved, keras.Sequential([keras.Input((3, 4), batch_size=2), layers.LSTM(8, stateful=True)]))
    with pytest.raises(ConversionError, match="keeps no state"):
        streampack.build(saved, out, target="onnx")


def test_text_and_ragged_inputs_are_refused(saved, out):
    save_function(saved, tf.strings.length, tf.TensorSpec([None], tf.string))
    with pytest.raises(ConversionError, match=r"serving_default_x0' \(it is not numbers\)"):
        streampack.build(saved, out, target="onnx")
    model = SavedModel.FromString((saved / "saved_model.pb").read_bytes())
    model.meta_graphs[0].signature_def["serving_default"].inputs["x0"].composite_tensor.SetInParent()
    (saved / "saved_model.pb").write_bytes(model.SerializeToString())
    with pytest.raises(ConversionError, match=r"sparse or ragged tensors \('x0'\)"):
        streampack.build(saved, out, target="onnx")


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_damaged_variable_is_named_and_the_last_build_stays(saved, out, name):
    """That includes a small one, which the translation folds into another."""
    save_function(saved, lambda x, w, v, b: x @ w @ v * b, ROWS, **WEIGHTS)
    check(saved, out, [X], incremental=True)
    before = stored(out)
    (info,) = (info for info in streampack.inspect(saved).tensors if info.name == name)
    flip_byte(saved / DATA, info.offset + info.nbytes - 4)
    for _ in range(2):
        with pytest.raises(SourceError, match=rf"{DATA}: tensor '{name}' .*damaged"):
            streampack.build(saved, out, target="onnx", incremental=True)
    assert stored(out) == before


@pytest.mark.parametrize("file", [DATA, "variables/variables.index", "saved_model.pb"])
def test_a_truncated_or_missing_file_is_named(saved, out, file):
    save_function(saved, two_layers, ROWS, **WEIGHTS)
    content = (saved / file).read_bytes()
    for size in (len(content) - 1, len(content) // 2, 3, 0):
        (saved / file).write_bytes(content[:size])
        with pytest.raises(SourceError, match=rf"{file} is (truncated|empty)"):
            streampack.build(saved, out)
    (saved / file).unlink()
    with pytest.raises(SourceError, match=f"{file} is missing"):
        streampack.build(saved / "saved_model.pb", out)


def test_the_variables_of_another_model(saved, out, tmp_path):
    save_function(saved, two_layers, ROWS, **WEIGHTS)
    save_function(tmp_path / "other", two_layers, ROWS, **WEIGHTS | {"v": random(0, 40, 7)})
    (tmp_path / "other/saved_model.pb").replace(saved / "saved_model.pb")
    with pytest.raises(SourceError, match=r"variables.index has float32 \[40, 40\] .* the variable 'v'"):
        streampack.build(saved, out)


@pytest.mark.usefixtures("no_waiting")
def test_a_damaged_graph_never_shows_a_python_error(saved, out):
    def function(x, w, v, b):
        return tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: row * b, lambda: row), x @ w)

    save_function(saved, function, ROWS, **WEIGHTS)
    content, generator, refused = (saved / "saved_model.pb").read_bytes(), np.random.default_rng(0), 0
    for _ in range(80):
        model = SavedModel.FromString(content)
        graph = model.meta_graphs[0].graph_def
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        nodes = bodies[generator.integers(len(bodies))]
        node, other = (nodes[index] for index in generator.integers(len(nodes), size=2))
        match generator.integers(4):
            case 0:
                del node.input[-1:]
            case 1:
                node.input[:1] = [other.name]
            case 2:
                node.op = other.op
            case 3:
                node.attr.clear()
        (saved / "saved_model.pb").write_bytes(model.SerializeToString())
        try:
            streampack.build(saved, out, target="onnx", dry_run=True)
        except StreampackError:
            refused += 1
    assert refused > 15


def test_from_a_web_server(saved, out, tmp_path, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    module = save_function(saved, two_layers, ROWS, **WEIGHTS)
    with Server(tmp_path) as server:
        streampack.build(f"{server.url}/saved/", out, target="onnx")
        streampack.build(f"{server.url}/saved/variables/variables.index", tmp_path / "weights")
    assert_matches(out, {"x0": X}, module.serve(X))
    assert sorted(stored(tmp_path / "weights").values()) == sorted(contents(WEIGHTS).values())


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "tensorflow.md").read_text()
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((None, None, 3), name="image"), layers.Conv2D(2, 3)])
    export_keras(tmp_path / "saved", model)
    tf.train.Checkpoint(w=tf.Variable(X)).save("run/ckpt")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"tf": tf})
    commands = re.findall(r"^streampack (\w+ \S+(?: -.*)?)$", page, re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        assert (result := cli(*shlex.split(command))).returncode == 0, result.stderr
    image = random(0, 1, 5, 5, 3)
    assert_matches(tmp_path / "out", {"image": image}, [model(image)])


def test_new_variables_under_the_same_graph(saved, out, tmp_path):
    """The passes' memo still fits the graph, but not the small variable that was folded into a weight."""

    def function(x, w, v, b):
        return (x @ w * b) @ v

    save_function(saved, function, ROWS, **WEIGHTS)
    check(saved, out, [X], incremental=True)
    for weights in (WEIGHTS | {"b": random(8, 40)}, WEIGHTS | {"b": random(8, 40), "v": random(9, 40, 40)}):
        save_function(tmp_path / "later", function, ROWS, **weights)
        for file in (tmp_path / "later/variables").iterdir():
            file.replace(saved / "variables" / file.name)
        assert check(saved, out, [X], incremental=True).converted == 1
