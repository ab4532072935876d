import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from real_models import ONNX_MODELS
from support import (
    cli,
    contents,
    files,
    initializers,
    layers,
    make_model,
    mlp,
    random,
    run,
    save,
    save_model,
    stored,
    value,
)
from toolchain import compile_dump

import streampack

KEY = "correct horse"
FEEDS = {"x": random(0, 2, 40), "c": np.array(True)}


def secretive(seed=0):
    """Everything that is to be hidden says 'secret'."""

    def weight(name, number):
        return initializers({name: random(number, 40, 40)})

    def branch(name):
        nodes = [node("MatMul", ["secret.a", "secret.inner"], [name], "secret node")]
        return helper.make_graph(
            nodes, "secret graph", [], [value(name)], weight("secret.inner", len(name)), "secret"
        )

    imports = [helper.make_opsetid("", 17), helper.make_opsetid("secret.domain", 1)]
    inner = [
        node("Constant", [], ["secret.k"], value=weight("secret.t", 1)[0]),
        node("MatMul", ["secret.p", "secret.k"], ["secret.q"]),
    ]
    function = helper.make_function(
        "secret.domain", "secretLayer", ["secret.p"], ["secret.q"], inner, imports[:1], doc_string="secret"
    )
    nodes = [
        node("MatMul", ["x", "secret.w"], ["secret.a"], "secret.w", "secret doc"),
        node(
            "If",
            ["c"],
            ["secret.b"],
            then_branch=branch("secret.then"),
            else_branch=branch("secret.otherwise"),
        ),
        node("Constant", [], ["secret.c"], value=initializers({"secret.small": np.float32(2)})[0]),
        node("Clip", ["secret.b", "", "secret.c"], ["secret.d"]),
        node("Add", ["secret.d", "secret.sparse"], ["secret.e"]),
        node("secretLayer", ["secret.e"], ["y"], domain="secret.domain"),
    ]
    inputs = [value("x", ["batch", 40]), value("c", [], TensorProto.BOOL)]
    model = make_model(
        nodes,
        weight("secret.w", 100 + seed),
        inputs,
        [value("y", ["batch", "secret.e_dim"])],
        functions=[function],
        opset_imports=imports,
        ir_version=10,
        doc_string="secret",
        producer_name="secret",
        domain="secret",
    )
    parts = initializers({"secret.sparse": random(2, 3), "secret.indices": np.arange(3)})
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [40]))
    model.graph.value_info.append(value("secret.a", ["batch", "secret.a_dim"]))
    note = model.graph.quantization_annotation.add(tensor_name="secret.a")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="secret.w")
    for owner in (
        model,
        model.graph,
        model.graph.node[0],
        model.graph.initializer[0],
        model.graph.input[0],
        model.functions[0],
    ):
        owner.metadata_props.add(key="secret", value="secret")
    model.MergeFromString(b"\xfa\x06\x06secret")  # a field that ONNX does not know
    return model


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "options",
    [
        {"target": "onnx"},
        {"target": "pack"},
        {},
        {"embed": "incbin"},
        {"embed": "array"},
        {"weights_only": True, "exclude": "secret.inner*"},
    ],
    ids=str,
)
def test_no_inner_name_and_no_key_is_left(tmp_path_factory, need_tool, options):
    need_tool("cc")
    folder = tmp_path_factory.mktemp("plain")
    source, out = save_model(folder / "m.onnx", secretive()), folder / "out"
    streampack.build(source, out, **options)
    assert b"secret" in everything_in(out)
    streampack.build(
        source, out, obfuscate=KEY, dtype="f16", rule="secret.k=keep", incremental=True, **options
    )
    found = everything_in(out) + (b"" if "target" in options else compile_dump(out, "-g").read_bytes())
    assert b"secret" not in found
    assert KEY.encode() not in found
    assert streampack.verify(out, source).ok
    assert not streampack.verify(out, save_model(source, secretive(1))).ok


def test_results_inputs_and_outputs_are_unchanged(tmp_path, out):
    source = save_model(tmp_path / "m.onnx", secretive())
    streampack.build(source, out, target="onnx", obfuscate=KEY)
    np.testing.assert_array_equal(run(out / "model.onnx", **FEEDS), run(source, **FEEDS))
    graph = onnx.load(out / "model.onnx").graph
    assert [item.name for item in (*graph.input, *graph.output)] == ["x", "c", "y"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize(("ir_version", "is_kept"), [(3, False), (4, True)])
def test_a_weight_keeps_its_name_only_if_callers_can_override_it(tmp_path, out, ir_version, is_kept):
    model = mlp(layers(1), ir_version=ir_version, opset=8)
    model.graph.input.append(value("w0", [40, 40]))
    source = save_model(tmp_path / "m.onnx", model)
    streampack.build(source, out, target="onnx", obfuscate=KEY)
    assert ("w0" in stored(out)) == is_kept
    np.testing.assert_array_equal(run(out / "model.onnx", x=FEEDS["x"]), run(source, x=FEEDS["x"]))


def test_attributes_of_functions_are_renamed_with_their_uses(tmp_path, out):
    leaky = node("LeakyRelu", ["p"], ["q"])
    leaky.attribute.add(name="alpha", type=onnx.AttributeProto.FLOAT, ref_attr_name="secret_slope")
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    function = helper.make_function("local", "Layer", ["p"], ["q"], [leaky], imports[:1], ["secret_slope"])
    call = node("Layer", ["x"], ["y"], domain="local", secret_slope=0.7)
    source = save_model(tmp_path / "m.onnx", make_model([call], functions=[function], opset_imports=imports))
    streampack.build(source, out, target="onnx", obfuscate=KEY)
    assert b"secret" not in everything_in(out)
    np.testing.assert_array_equal(run(out / "model.onnx", x=FEEDS["x"]), run(source, x=FEEDS["x"]))


def test_names_that_a_runtime_or_a_caller_looks_up_are_kept(tmp_path, out):
    nodes = [node("Neg", ["input_ids"], ["secret"]), node("Neg", ["secret"], ["logits"])]
    decoder = helper.make_graph(nodes, "decoder", [value("input_ids")], [value("logits")])
    inputs = [helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, ["batch"])]
    model = make_model(
        [node("GreedySearch", ["x"], ["y"], domain="com.microsoft", decoder=decoder)], inputs=inputs
    )
    streampack.build(save_model(tmp_path / "m.onnx", model), out, target="onnx", obfuscate=KEY)
    written = (out / "model.onnx").read_bytes()
    assert [name in written for name in (b"input_ids", b"logits", b"batch", b"secret")] == [
        True,
        True,
        True,
        False,
    ]


def test_verify_sees_swapped_tensors_of_a_selection(tmp_path, out):
    a, b, c = layers(3).values()
    streampack.build(save(tmp_path / "m", {"w0": a, "w1": b, "other": c}), out, obfuscate=KEY, include="w*")
    assert streampack.verify(out, tmp_path / "m").ok
    assert not streampack.verify(out, save(tmp_path / "m", {"w0": b, "w1": a, "other": c})).ok


def test_objects_of_a_plain_build_get_a_warning(tmp_path, out):
    streampack.build(source := save(tmp_path / "m", layers(1)), out)
    (out / "libmodel.a").touch()
    assert "still hold the original names" in streampack.build(source, out, obfuscate=KEY).notes[0]


def test_no_name_of_a_real_model_is_left(download, tmp_path, out, need_tool):
    need_tool("cc")
    source = download(*ONNX_MODELS["MiniLM"][:2])
    streampack.build(source, out, embed="incbin", obfuscate=KEY)
    graph = onnx.load(source).graph
    names = {name for item in graph.node for name in (item.name, *item.input, *item.output)}
    names -= {item.name for item in (*graph.input, *graph.output)}
    # Numbers and other short names occur in any 90 MB by chance.
    stems = {name[:7].encode() for name in names if len(name) >= 7}
    found = b"".join(files(out).values()) + compile_dump(out).read_bytes()
    assert len(stems) >= 3
    assert [stem for stem in stems if stem in found] == []


def test_rebuilds_stay_incremental_and_a_new_key_renames_without_converting(tmp_path, out):
    def build(tensors, key=KEY):
        source = save_model(tmp_path / "m.onnx", mlp(tensors))
        return streampack.build(source, out, obfuscate=key, dtype="f16", incremental=True, explain=True)

    build(layers(40))
    names, edited = set(stored(out)), layers(40) | {"w7": random(99, 40, 40)}
    report = build(edited)
    assert (set(stored(out)), report.converted) == (names, 1)
    assert (report.reasons[0].name, report.reasons[0].reason) == ("w7", "values changed")
    assert not any(name.startswith("op_") for name in report.files_written)
    assert streampack.compact(out).bytes_freed > 0
    report = streampack.build(tmp_path / "m.onnx", out, obfuscate="other", dtype="f16", incremental=True)
    assert (report.converted, len(stored(out)), set(stored(out)) & names) == (0, 40, set())


def test_the_key_from_the_environment_and_the_name_map(tmp_path, out):
    tensors = {"secret.a": random(0, 3), "secret.b": random(1, 3)}
    source, name_map = save(tmp_path / "m", tensors), tmp_path / "names.json"
    arguments = ["build", source, "-o", out, "--incremental", "--obfuscate", "env:MODEL_KEY"]
    assert "'MODEL_KEY' is empty or not set" in cli(*arguments).stderr
    environment = os.environ | {"MODEL_KEY": KEY}
    cli(*arguments, env=environment)
    assert b"secret" not in everything_in(out)
    assert not streampack.build(source, out, obfuscate=KEY, incremental=True).stale

    for _ in range(2):
        assert cli(*arguments, "--name-map", name_map, env=environment).returncode == 0
    originals = json.loads(name_map.read_text())["names"]
    assert {originals[name]: found for name, found in stored(out).items()} == contents(tensors)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("out/names.json", "would ship"),
        ("m", "is not a name map"),
        (".", "not a regular file"),
        ("no/names", "not a folder"),
    ],
)
def test_a_bad_place_for_the_name_map(tmp_path, out, place, cause):
    with pytest.raises(streampack.OutputError, match=cause):
        streampack.build(save(tmp_path / "m", layers(1)), out, obfuscate=KEY, name_map=tmp_path / place)
    assert not out.exists()
