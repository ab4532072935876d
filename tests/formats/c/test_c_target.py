import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper
from support import (
    data_file,
    flip_byte,
    layers,
    make_model,
    mlp,
    random,
    raw_safetensors,
    rounded,
    run,
    save,
    save_model,
    stored,
)
from toolchain import PROGRAMS, call, compile_dump, read_from_c, tensors_in

import streampack
from streampack.core import dtypes
from streampack.graph.element_types import TO_ONNX

ODD_NAMES = [
    "",
    'quote" back\\slash\\',
    "*/ #error comment /*",
    "line\nbreak\r\n#error",
    "trigraph??/",
    "??=??(",
    "%s%n",
    "zero\0byte",
    "zero",
    "\x011",
    "重み/é/🙂",
    "{{ 1 / 0 }}{% endfor %}",
    "$(shell false);${x}",
    "a" * 3000,
]


@pytest.fixture(autouse=True)
def compilers(need_tool):
    need_tool("cc", "c++")


@pytest.mark.parametrize("flags", [["-O0"], ["-O2"], ["-fsanitize=undefined", "-fno-sanitize-recover"]])
def test_c_reads_the_same_bytes_as_python(tmp_path, out, flags):
    tensors = {
        **layers(70, (3, 5)),
        "copy": random(0, 3, 5),
        "scalar": np.array(7, np.int64),
        "empty": np.zeros((0, 4), np.float32),
        "mask": np.array([True, False]),
    }
    report = streampack.build(save(tmp_path / "m", tensors), out, dtype="f16", rule="w1*=bf16")
    dump = read_from_c(out, *flags)
    assert tensors_in(dump) == stored(out)
    assert {misalignment for *_, misalignment in dump["tensors"]} == {0}
    assert dump["data_file"] == report.data_file
    assert dump["checksum"] == streampack.inspect(out).source_checksum
    assert dump["graph"] == ""


def test_every_dtype_has_its_name_in_c(tmp_path, out):
    weights = [
        onnx.TensorProto(
            name=dtype.name, data_type=TO_ONNX[dtype], dims=[8], raw_data=bytes(range(dtype.bits))
        )
        for dtype in dtypes.ALL
    ]
    model = make_model([helper.make_node("Identity", ["x"], ["y"])], weights)
    streampack.build(save_model(tmp_path / "m.onnx", model), out)
    assert tensors_in(read_from_c(out)) == {
        tensor.name: (helper.tensor_dtype_to_np_dtype(tensor.data_type).name, (8,), tensor.raw_data)
        for tensor in weights
    }


def test_a_model_without_tensors_compiles(tmp_path, out):
    (tmp_path / "m").write_bytes(raw_safetensors({}))
    streampack.build(tmp_path / "m", out)
    assert read_from_c(out, "-O2")["tensors"] == []


def test_any_name_stays_text(tmp_path, out):
    weights = {name: random(index, 40, 40) for index, name in enumerate(ODD_NAMES)}
    streampack.build(save(tmp_path / "m", weights), out)
    assert set(tensors_in(read_from_c(out))) == set(ODD_NAMES)

    del weights[""]
    model = mlp(weights)
    model.graph.node.add(op_type=ODD_NAMES[2], attribute=[helper.make_attribute("text", ODD_NAMES)])
    streampack.build(save_model(tmp_path / "m.onnx", model), out)
    graph = onnx.ModelProto.FromString(bytes.fromhex(read_from_c(out)["graph"])).graph
    assert [tensor.name for tensor in graph.initializer] == ODD_NAMES[1:]
    assert graph.node[-1] == model.graph.node[-1]


def test_the_graph_from_c_runs_in_onnx_runtime(tmp_path, out):
    weights = layers(3)
    model = mlp(weights)
    # Enough distinct ops for several shards, each of several string literals.
    for index in range(900):
        model.graph.node.append(helper.make_node("Selu", ["x"], [f"unused{index}"], alpha=1 + index / 7))
    source = save_model(tmp_path / "m.onnx", model)
    streampack.build(source, out, dtype="f16")
    assert len(list(out.glob("op_*.c"))) > 2
    graph = bytes.fromhex(read_from_c(out)["graph"])

    streampack.build(source, tmp_path / "onnx", dtype="f16", target="onnx")
    assert graph == (tmp_path / "onnx/model.onnx").read_bytes()
    (out / "from_c.onnx").write_bytes(graph)
    reference = save_model(tmp_path / "r.onnx", mlp({name: rounded(w) for name, w in weights.items()}))
    x = random(9, 2, 40)
    np.testing.assert_array_equal(run(out / "from_c.onnx", x=x), run(reference, x=x))


def test_open_checks_the_data_file(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out)
    streampack.build(save(tmp_path / "other", {**layers(2), "w1": random(5, 40, 40)}), tmp_path / "other-out")
    program, data = compile_dump(out), data_file(out)

    def refusal(*path):
        result = subprocess.run([program, *path], capture_output=True, text=True, check=False)
        assert result.returncode == 1
        return result.stdout

    assert tensors_in(json.loads(call(program, data))) == stored(out)
    assert "invalid argument" in refusal()
    assert "cannot be opened" in refusal(tmp_path / "other-out")
    assert "another build" in refusal(data_file(tmp_path / "other-out"))
    flip_byte(data, data.stat().st_size - 1)
    assert "another build" in refusal(out)
    data.write_bytes(data.read_bytes()[:-1])
    assert "too short" in refusal(out)


def test_an_older_program_keeps_its_values_after_an_append(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out)
    program, before = compile_dump(out), stored(out)
    streampack.build(save(tmp_path / "m", {**layers(2), "w1": random(5, 40, 40)}), out, incremental=True)
    assert tensors_in(json.loads(call(program, out))) == before != stored(out)


def test_a_mixture_of_two_builds_does_not_link(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out)
    old_index = (out / "model_index.c").read_bytes()
    streampack.build(save(tmp_path / "m", layers(3)), out, incremental=True)
    (out / "model_index.c").write_bytes(old_index)
    with pytest.raises(AssertionError, match="model_tensor_"):
        compile_dump(out)


@pytest.fixture
def two_models(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(PROGRAMS / "two_models.cpp", project)

    def build(tag, fill):
        source = save_model(tmp_path / f"{tag}.onnx", mlp({"w": np.full((40, 40), fill, np.float32)}))
        streampack.build(source, project / tag, tag=tag, incremental=True)

    build("encoder", 1.5)
    build("decoder", -2)
    return project, build


def test_two_tags_link_into_one_cpp_program_with_cmake(two_models, need_tool):
    need_tool("cmake", "make")
    project, build = two_models
    (project / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(app LANGUAGES C CXX)
        add_compile_options(-Wall -Wextra -Werror)
        add_subdirectory(encoder)
        add_subdirectory(decoder)
        add_executable(app two_models.cpp)
        target_link_libraries(app encoder decoder)
    """)
    call("cmake", "-S", ".", "-B", "build", cwd=project)
    call("cmake", "--build", "build", cwd=project)
    assert call("build/app", "encoder", "decoder", cwd=project) == "1.5 -2\n"
    build("decoder", 3)
    log = call("cmake", "--build", "build", cwd=project)
    assert call("build/app", "encoder", "decoder", cwd=project) == "1.5 3\n"
    assert "op_" not in log


def test_two_tags_link_with_make(two_models, need_tool):
    need_tool("make")
    project, build = two_models
    (project / "Makefile").write_text(
        "include encoder/encoder.mk\n"
        "decoder_BUILD_DIR := objects\n"
        "include decoder/decoder.mk\n"
        "app: two_models.cpp $(encoder_LIBRARY) $(decoder_LIBRARY)\n"
        "\t$(CXX) -Wall -Wextra -Werror $(encoder_CPPFLAGS) $(decoder_CPPFLAGS) $^ -o $@\n"
    )
    call("make", cwd=project)
    assert call("./app", "encoder", "decoder", cwd=project) == "1.5 -2\n"
    build("decoder", 3)
    log = call("make", cwd=project)
    assert call("./app", "encoder", "decoder", cwd=project) == "1.5 3\n"
    assert "-c encoder" not in log
    assert "-c decoder/op_" not in log


def test_the_makefile_builds_a_library_on_its_own(tmp_path, out, need_tool):
    need_tool("make")
    streampack.build(save(tmp_path / "m", layers(2)), out)
    call("make", "-f", "model.mk", cwd=out)
    call("cc", "-I", out, PROGRAMS / "dump.c", out / "libmodel.a", "-o", tmp_path / "dump")
    assert tensors_in(json.loads(call(tmp_path / "dump", out))) == stored(out)


@pytest.mark.parametrize(
    "tag",
    ["my-model", "3d", "int", "class", "string", "all", "test", "x", "Ort", "shm", "_x", "a/b", "é", ""],
)
def test_a_tag_that_c_cannot_use_is_refused(tmp_path, out, tag):
    with pytest.raises(streampack.UsageError, match="--tag"):
        streampack.build(save(tmp_path / "m", layers(1)), out, tag=tag)
    assert not out.exists()


@pytest.mark.parametrize("embed", ["none", "incbin"])
def test_no_tag_can_repeat_a_private_name(tmp_path, out, embed):
    """A private function `hash_tensor` would clash with the type of that name under the tag `hash`."""
    streampack.build(save_model(tmp_path / "m.onnx", mlp(layers(1))), out, tag="tag", embed=embed)
    text = "".join(path.read_text() for path in out.glob("*.[ch]"))
    names = set(re.findall(r"\w+", re.sub(r'"(\\.|[^"\\])*"|/\*.*?\*/', "", text, flags=re.DOTALL)))
    endings = tuple(name[3:] for name in names if name.startswith(("tag_", "TAG_")))
    assert {"_tensor", "_graph_of", "_OK"} <= set(endings)
    assert {
        name for name in names if name.endswith(endings) and not name.startswith(("tag_", "TAG_"))
    } == set()
