import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import (
    cast,
    contents,
    data_file,
    files,
    layers,
    mlp,
    random,
    raw_safetensors,
    save,
    save_model,
    stored,
)
from toolchain import PROGRAMS, WARNINGS, call, compile_dump, read_from_c, tensors_in

import streampack
from streampack.formats.c import shards
from streampack.formats.c import writer as c_target

EMBEDDED = ["incbin", "array"]
COMPILERS = {
    "gcc": ("gcc", "-std=c99"),
    "g++": ("g++", "-std=c++17", "-x", "c++"),
    "clang": ("clang", "-std=c99"),
    "clang++": ("clang++", "-std=c++17", "-x", "c++"),
}
TENSORS = {
    **layers(3),
    "every byte": np.arange(1000).astype(np.uint8),
    "odd": np.arange(3, dtype=np.int8),
    "empty": np.zeros((0, 2), np.float32),
    "scalar": np.array(1.5),
    "twin": random(0, 40, 40),
}


@pytest.fixture
def source(tmp_path):
    model = mlp(layers(3))
    model.graph.initializer.extend(mlp(TENSORS).graph.initializer[3:])
    return save_model(tmp_path / "m.onnx", model)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "EMBEDDED_BYTES_PER_SHARD", 14_000)


@pytest.mark.parametrize("embed", ["none", *EMBEDDED])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_each_compiler_gives_the_stored_bytes(source, out, need_tool, small_shards, compiler, embed):
    need_tool(compiler)
    streampack.build(source, out, embed=embed)
    program = compile_dump(out, "-O2", compiler=COMPILERS[compiler])
    if embed != "none":
        shutil.rmtree(out)
    dump = json.loads(call(program, out))
    assert tensors_in(dump) == contents(TENSORS)
    assert {misalignment for *_, misalignment in dump["tensors"]} == {0}


@pytest.mark.parametrize(
    "tensors", [TENSORS, {"row": np.ones(2000, np.uint8)}, {"empty": TENSORS["empty"]}, {}]
)
@pytest.mark.parametrize(
    ("embed", "flag"), [("incbin", "-O0"), ("array", "-O0"), ("array", "-DSTREAMPACK_SHORT_LITERALS")]
)
def test_edge_sizes_and_the_spelling_for_other_compilers(tmp_path, out, need_tool, tensors, embed, flag):
    need_tool("cc")
    source = save(tmp_path / "m", tensors) if tensors else tmp_path / "m"
    if not tensors:
        source.write_bytes(raw_safetensors({}))
    streampack.build(source, out, embed=embed, align="8K")
    assert tensors_in(read_from_c(out, flag)) == contents(tensors)


def test_an_array_of_several_chunks(tmp_path, out, need_tool):
    need_tool("cc")
    tensors = {"a": random(0, 7), "b": random(1, 600_001)}
    streampack.build(save(tmp_path / "m", tensors), out, embed="array", dtype="f16")
    assert tensors_in(read_from_c(out)) == cast(tensors, np.float16)


@pytest.mark.parametrize("embed", EMBEDDED)
def test_a_microcontroller_needs_no_heap_file_system_or_posix(source, out, need_tool, embed):
    need_tool("arm-none-eabi-gcc")
    streampack.build(source, out, embed=embed)
    flags = ["-std=c99", "-mcpu=cortex-m4", "-mthumb", "-Os", *WARNINGS, "-I."]
    call("arm-none-eabi-gcc", *flags, "-r", "-nostdlib", *out.glob("*.c"), "-o", "all.o", cwd=out)
    assert set(call("arm-none-eabi-nm", "-uj", "all.o", cwd=out).split()) <= {"memcmp", "memcpy", "strlen"}
    # Everything is in flash, and nothing in RAM.
    flash, *ram = map(int, call("arm-none-eabi-size", "all.o", cwd=out).splitlines()[1].split()[:3])
    assert (flash > 3 * 6400, sum(ram) <= 4) == (True, True)
    assert TENSORS["w1"].tobytes() in (out / "all.o").read_bytes()


@pytest.mark.parametrize("embed", EMBEDDED)
def test_mingw(source, out, need_tool, embed):
    need_tool("x86_64-w64-mingw32-gcc")
    streampack.build(source, out, embed=embed)
    program = compile_dump(out, "-O2", compiler=("x86_64-w64-mingw32-gcc", "-std=c99"), name="dump.exe")
    assert TENSORS["w1"].tobytes() in program.read_bytes()


@pytest.mark.parametrize("triple", ["arm64-apple-macos11", "x86_64-apple-macos11", "aarch64-linux-gnu"])
def test_incbin_assembles_for_other_systems(source, out, need_tool, triple):
    need_tool("clang")
    streampack.build(source, out, embed="incbin")
    (shard,) = out.glob("tensor_*.c")
    call(
        "clang", "-target", triple, "-ffreestanding", *WARNINGS, "-I", out, "-c", shard, "-o", out / "shard.o"
    )
    assert TENSORS["w1"].tobytes() in (out / "shard.o").read_bytes()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("embed", ["none", *EMBEDDED])
def test_the_loader_is_clean_under_sanitizers(source, tmp_path, out, need_tool, compiler, embed):
    need_tool(compiler)
    streampack.build(source, out, embed=embed)
    program = compile_dump(
        out, "-fsanitize=address,undefined", "-fno-sanitize-recover=all", compiler=COMPILERS[compiler]
    )
    data, whole = data_file(out), data_file(out).read_bytes()

    def outcome():
        # Without address randomization: older sanitizers crash at random on kernels with more of it.
        result = subprocess.run(["setarch", "-R", program, out], capture_output=True, text=True, check=False)
        assert result.stderr == ""
        return result.stdout

    assert tensors_in(json.loads(outcome())) == contents(TENSORS)
    for content, cause in [(b"", "short"), (whole[:-1], "short"), (whole[::-1], "another"), (None, "opened")]:
        data.unlink() if content is None else data.write_bytes(content)
        assert (cause if embed == "none" else "tensors") in outcome()


def test_incbin_notices_a_shard_that_was_assembled_from_another_build(tmp_path, out, need_tool):
    need_tool("cc")
    other = tmp_path / "other"
    for folder, last in ((out, 1), (other, 2)):
        for seed in (0, last):
            source = save(tmp_path / "m", {"w": random(seed, 100)})
            streampack.build(source, folder, embed="incbin", incremental=True)
    assert data_file(out).name == data_file(other).name
    # The assembler looks in the current folder first.
    call("cc", "-I", out, "-c", *out.glob("tensor_*.c"), "-o", "shard.o", cwd=other)
    rest = [*out.glob("model*.c"), *out.glob("names_*.c")]
    call("cc", "-I", out, PROGRAMS / "dump.c", *rest, other / "shard.o", "-o", tmp_path / "dump")
    assert (
        "another build"
        in subprocess.run([tmp_path / "dump"], capture_output=True, text=True, check=False).stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("embed", EMBEDDED)
@pytest.mark.parametrize("tool", ["model.mk", "Unix Makefiles", "Ninja"])
def test_one_changed_tensor_recompiles_few_shards(tmp_path, need_tool, small_shards, tool, embed):
    need_tool("cmake", "make", "ninja")
    project, tensors = tmp_path / "project", layers(12)
    options = {"embed": embed, "incremental": True}
    streampack.build(save_model(tmp_path / "m.onnx", mlp(tensors)), tmp_path / "elsewhere", **options)
    project.mkdir()
    out = (tmp_path / "elsewhere").rename(project / "out")
    shutil.copy(PROGRAMS / "dump.c", project)
    (project / "Makefile").write_text(
        "include out/model.mk\nbuild/dump: dump.c $(model_LIBRARY)\n"
        "\tmkdir -p build && $(CC) $(model_CPPFLAGS) $^ $(model_LDFLAGS) -o $@\n"
    )
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory(out)\n"
        "add_executable(dump dump.c)\ntarget_link_libraries(dump model)\n"
    )
    if tool != "model.mk":
        call("cmake", "-S", project, "-B", project / "build", "-G", tool, "-DCMAKE_C_FLAGS=-flto")

    def compiled():
        log = (
            call("make", "-C", project) if tool == "model.mk" else call("cmake", "--build", project / "build")
        )
        assert tensors_in(json.loads(call(project / "build/dump"))) == contents(tensors)
        return re.findall(
            r"(?:-c|Building C object) \S*/(tensor|op|names|wiring|model_index|model)\w*\.c", log
        )

    assert compiled().count("tensor") == 6
    for seed, name in enumerate(["w4", "w11"], 100):
        tensors[name] = random(seed, 40, 40)
        streampack.build(save_model(tmp_path / "m.onnx", mlp(tensors)), out, **options)
        assert sorted(compiled()) in (["model_index", "tensor"], ["model_index", "tensor", "tensor"])


def test_shards_hold_up_to_16_mib_or_one_tensor(tmp_path, out):
    sizes = [5, 5, 5, 5, 20, 1]
    tensors = {f"w{index}": np.full(mib << 20, index, np.uint8) for index, mib in enumerate(sizes)}
    streampack.build(save(tmp_path / "m", tensors), out, embed="incbin")
    lengths = [re.findall(r"\.incbin .*, (\d+)\\n", path.read_text())[:-1] for path in out.glob("tensor_*.c")]
    assert sorted([int(length) >> 20 for length in shard] for shard in lengths) == [[1], [5], [5, 5, 5], [20]]


def test_array_shards_are_mended_predicted_and_compacted(source, tmp_path, out, need_tool, small_shards):
    need_tool("cc")
    options = {"embed": "array", "incremental": True}
    predicted = streampack.build(source, out, dry_run=True, **options)
    assert streampack.build(source, out, **options).files_written == predicted.files_written
    before, shard = files(out), next(out.glob("tensor_*.c"))
    os.truncate(shard, 5000)
    assert streampack.build(source, out, **options).files_written == [shard.name]
    assert files(out) == before

    streampack.build(save_model(source, mlp(layers(4))), out, **options)
    streampack.compact(out)
    assert streampack.verify(out, source).ok
    assert tensors_in(read_from_c(out)) == stored(out) == contents(layers(4))


def test_a_large_array_gets_a_warning(source, out, monkeypatch):
    assert streampack.build(source, out, embed="array").notes == []
    monkeypatch.setattr(c_target, "LARGE_ARRAY", 1000)
    assert "--embed incbin builds much faster" in streampack.build(source, out, embed="array").notes[0]


@pytest.mark.parametrize("target", ["onnx", "pack"])
@pytest.mark.parametrize("option", [{"embed": "incbin"}, {"templates": "."}])
def test_other_targets_refuse_these_options(source, out, target, option):
    with pytest.raises(streampack.UsageError, match=f"--target {target} does not use --"):
        streampack.build(source, out, target=target, **option)
