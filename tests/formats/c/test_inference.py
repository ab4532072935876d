"""Models run from C, by ONNX Runtime's C library, against its Python package."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from inference import compile_inference, infer
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from real_models import ONNX_MODELS
from support import (
    ROOT,
    cli,
    data_file,
    flip_byte,
    initializers,
    layers,
    make_model,
    mlp,
    random,
    run,
    save_model,
    value,
)
from toolchain import call

import streampack

pytestmark = pytest.mark.usefixtures("remove_large_files")


def check(source, out, runtime, all_feeds, tolerance, **options):
    reference = out.with_name("reference")
    streampack.build(source, reference, target="onnx", dtype=options.get("dtype"))
    streampack.build(source, out, **options)
    program, same_release = compile_inference(out, runtime)
    if options["embed"] != "none":
        shutil.rmtree(out)
    output = onnx.load(reference / "model.onnx", load_external_data=False).graph.output[0].name
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # as infer.c does
    session = onnxruntime.InferenceSession(
        reference / "model.onnx" if "dtype" in options else source, settings
    )
    for feeds in all_feeds:
        expected = session.run(None, feeds)[0].ravel()
        # Only the same release gives the same bits.
        np.testing.assert_array_equal(infer(same_release, out, output, feeds), expected)
        assert np.linalg.norm(infer(program, out, output, feeds) - expected) <= tolerance * np.linalg.norm(
            expected
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"embed": embed}) for name in ("MiniLM", "piper") for embed in ("none", "incbin")),
        ("MiniLM", {"embed": "array", "dtype": "f16", "obfuscate": "key"}),
        ("piper", {"embed": "array", "dtype": "f16", "obfuscate": "key"}),
    ],
    ids=str,
)
def test_real_models(download, out, runtime, name, options):
    repository, file, feeds, _ = ONNX_MODELS[name]
    check(download(repository, file), out, runtime, [feeds], 1e-3, **options)


def constant(name, seed):
    return node("Constant", [], [name], value=initializers({"c": random(seed, 40, 40) / 6})[0])


def control_flow():
    """Weights in a branch, in its loop, as its result, shadowing another, and in a function."""
    own = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("h")]
    body = helper.make_graph(
        [
            constant("k", 1),
            node("MatMul", ["h", "w"], ["a"]),
            node("MatMul", ["a", "k"], ["b"]),
            node("Identity", ["go"], ["on"]),
        ],
        "body",
        own,
        [value("on", [], TensorProto.BOOL), value("b")],
        initializers({"w": random(2, 40, 40) / 6}),
    )
    looping = helper.make_graph(
        [node("Loop", ["three", "", "x"], ["looped"], body=body), node("MatMul", ["looped", "top"], ["t"])],
        "then",
        [],
        [value("t")],
        initializers({"three": np.array(3), "top": random(3, 40, 40)}),
    )
    plain = helper.make_graph([constant("w", 4)], "else", [], [value("w")])
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    function = helper.make_function(
        "local", "Layer", ["p"], ["q"], [constant("f", 5), node("MatMul", ["p", "f"], ["q"])], imports[:1]
    )
    nodes = [
        node("If", ["c"], ["chosen"], then_branch=looping, else_branch=plain),
        constant("outer", 6),
        node("Sum", ["chosen", "top", "outer"], ["sum"]),
        node("Layer", ["sum"], ["y"], domain="local"),
    ]
    inputs = [value("x", [40, 40]), value("c", [], TensorProto.BOOL)]
    return make_model(nodes, {"top": random(7, 40, 40)}, inputs, functions=[function], opset_imports=imports)


@pytest.mark.parametrize("options", [{}, {"dtype": "f16", "obfuscate": "key"}, {"dtype": "int8"}], ids=str)
@pytest.mark.parametrize("embed", ["none", "incbin", "array"])
def test_weights_inside_if_and_loop(tmp_path, out, runtime, embed, options):
    feeds = [{"x": random(0, 40, 40), "c": np.array(choice)} for choice in (True, False)]
    check(save_model(tmp_path / "m.onnx", control_flow()), out, runtime, feeds, 1e-5, embed=embed, **options)


@pytest.mark.parametrize("embed", ["none", "incbin"])
@pytest.mark.parametrize(
    "compiler",
    [("g++", "-std=c++17", "-x", "c++"), ("clang", "-std=c99"), ("clang++", "-std=c++17", "-x", "c++")],
    ids=lambda c: c[0],
)
def test_the_header_with_other_compilers(tmp_path, out, runtime, need_tool, compiler, embed):
    need_tool(compiler[0])
    source, x = save_model(tmp_path / "m.onnx", mlp(layers(1))), random(0, 2, 40)
    streampack.build(source, out, embed=embed)
    found = infer(compile_inference(out, runtime, compiler)[0], out, "y", {"x": x})
    np.testing.assert_allclose(found, (x @ layers(1)["w0"]).ravel(), atol=1e-4)


def test_a_foreign_data_file_gives_no_session(tmp_path, out, runtime):
    streampack.build(save_model(tmp_path / "m.onnx", mlp(layers(1))), out)
    program, _ = compile_inference(out, runtime)
    result = subprocess.run([program, data_file(out), "y", "y"], capture_output=True, text=True, check=False)
    assert "not the file" in result.stdout
    flip_byte(data_file(out), data_file(out).stat().st_size - 1)
    result = subprocess.run([program, out, "y", tmp_path / "y"], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (
        1,
        "the data file belongs to another build, which this program was not compiled for\n",
    )


def test_the_example_in_the_docs(download, tmp_path, runtime, need_tool):
    need_tool("cmake", "make")
    source, build = (
        shutil.copy(download(*ONNX_MODELS["MiniLM"][:2]), tmp_path / "my model.onnx"),
        tmp_path / "a build",
    )
    tokens = np.array([[101, 7592, 2088, 102]])
    command = f"-DSTREAMPACK_EXECUTABLE={Path(sys.executable).with_name('streampack')}"
    package = f"-Dstreampack_DIR={cli('--cmake-dir').stdout.strip()}"
    example = ROOT / "docs/example"
    call(
        "cmake",
        "-S",
        example,
        "-B",
        build,
        f"-DMODEL={source}",
        f"-DCMAKE_PREFIX_PATH={runtime}",
        command,
        package,
    )
    for _ in range(2):
        call("cmake", "--build", build)
        states = run(source, input_ids=tokens, attention_mask=tokens * 0 + 1, token_type_ids=tokens * 0)[0]
        printed = np.array(call(build / "embed", *tokens[0]).split(), float)
        np.testing.assert_allclose(printed, states[0].mean(axis=0), atol=5e-3)
        # The next build has to convert again by itself.
        model = onnx.load(source)
        last = next(
            tensor for tensor in model.graph.initializer if tensor.name.endswith("5.output.LayerNorm.bias")
        )
        last.CopyFrom(initializers({last.name: random(0, 384)})[0])
        onnx.save(model, source)
