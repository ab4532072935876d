"""The library in the builds of CMake, make and Meson."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import ROOT, cli, contents, data_file, files, layers, mlp, random, save, save_model, stored
from toolchain import PROGRAMS, call, compile_dump, read_from_c, tensors_in

import streampack

BIN = Path(sys.executable).parent
HEAD = "cmake_minimum_required(VERSION 3.20)\nproject(app C)\n"


@pytest.fixture(autouse=True)
def tools(need_tool, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    need_tool("cc", "cmake", "make", "ninja")


@pytest.fixture(scope="module")
def package():
    return f"-Dstreampack_DIR={cli('--cmake-dir').stdout.strip()}"


def project_with(folder, text):
    folder.mkdir()
    shutil.copy(PROGRAMS / "dump.c", folder)
    (folder / "CMakeLists.txt").write_text(HEAD + text)
    return folder


def save_with_external_data(path, tensors, location):
    onnx.save(mlp(tensors), path, save_as_external_data=True, location=location)
    return path


def dumped(program, *folder):
    return tensors_in(json.loads(call(program, *folder)))


def objects_in(folder):
    return sorted(path.name for path in folder.rglob("*.o"))


@pytest.mark.parametrize("embed", ["none", "incbin", "array"])
def test_stable_names_depend_on_the_options_alone(tmp_path, out, embed):
    listings = set()
    for source in (
        save(tmp_path / "few", layers(1)),
        save_model(tmp_path / "many", mlp(layers(150, (16, 16)))),
    ):
        options = {"embed": embed, "stable_names": True, "incremental": True}
        predicted = streampack.build(source, out, dry_run=True, **options)
        assert streampack.build(source, out, **options).files_written == predicted.files_written
        listings.add(frozenset(files(out).keys() - {data_file_of(out).name}))
    assert len(listings) == 1
    assert tensors_in(read_from_c(out)) == contents(layers(150, (16, 16)))

    before = files(out)
    for name in ("model_ops.c", "model_wiring.c", "model_names.c", "model_tensors_3.c"):
        (out / name).write_text("edited")
    streampack.build(source, out, **options)
    assert files(out) == before
    streampack.compact(out)
    assert streampack.verify(out, source).ok
    streampack.build(source, out, embed=embed, incremental=True)
    streampack.build(source, tmp_path / "plain", embed=embed)
    # The manifest also lists the files that were removed.
    assert files(out) | {"model.manifest": b""} == files(tmp_path / "plain") | {"model.manifest": b""}


def data_file_of(folder):
    return (folder / "model.data").resolve()


def test_a_copy_of_the_data_file_under_its_stable_name(tmp_path, out):
    streampack.build(save_model(tmp_path / "m.onnx", mlp(layers(2))), out, stable_names=True)
    (tmp_path / "shipped").mkdir()
    shutil.copy(out / "model.data", tmp_path / "shipped")
    assert dumped(compile_dump(out), tmp_path / "shipped") == stored(out)


def test_a_mixture_of_two_builds_with_stable_names_does_not_link(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out, stable_names=True)
    old = (out / "model_tensors_0.c").read_bytes()
    streampack.build(save(tmp_path / "m", {**layers(2), "w1": random(5, 40, 40)}), out, stable_names=True)
    (out / "model_tensors_0.c").write_bytes(old)
    with pytest.raises(AssertionError, match="model_tensor_"):
        compile_dump(out)


@pytest.mark.slow
@pytest.mark.parametrize(("generator", "name"), [("Ninja", "-a model"), ("Unix Makefiles", "-it's $a #1")])
def test_cmake_converts_at_build_time_installs_and_exports(tmp_path, package, generator, name):
    project = project_with(
        tmp_path / "a project",
        f"""
        find_package(streampack REQUIRED)
        streampack_add_model(model SOURCE "{name}.onnx" OPTIONS --rule "w[0]*=keep" --align 128)
        add_executable(dump dump.c)
        target_link_libraries(dump model)
        install(TARGETS dump)
        streampack_install_model(model EXPORT models)
        install(EXPORT models NAMESPACE app:: DESTINATION lib/cmake/app FILE app-config.cmake)
        """,
    )
    build, prefix, tensors = tmp_path / "a build", tmp_path / "a prefix", layers(20)
    out = build / "streampack/model"
    save_with_external_data(project / f"{name}.onnx", tensors, name)
    call("cmake", "-S", project, "-B", build, "-G", generator, package)
    assert not any(out.iterdir())

    def steps():
        log = call("cmake", "--build", build, "--parallel", 2)
        assert dumped(build / "dump", out) == contents(tensors)
        return log.count("Converting"), log.count("Building C"), log.count("Linking")

    assert steps() == (1, 22, 2)
    objects = objects_in(build)
    assert steps() == (0, 0, 0)
    # Only the external data changes, which CMake knows of from the depfile.
    tensors["w0"] = random(99, 40, 40)
    with (project / name).open("r+b") as file:
        file.write(tensors["w0"].tobytes())
    assert steps() == (1, 3, 2)
    assert steps() == (0, 0, 0)
    (project / name).touch()
    assert steps() == (1, 0, 0)
    assert steps() == (0, 0, 0)
    assert objects_in(build) == objects

    call("cmake", "--install", build, "--prefix", prefix)
    shutil.rmtree(build)
    shutil.rmtree(project)
    prefix = prefix.rename(tmp_path / "moved")
    assert (
        dumped(prefix / "bin/dump", prefix / "share/model")
        == contents(tensors)
        == stored(prefix / "share/model")
    )
    user = project_with(
        tmp_path / "user",
        """
        find_package(app REQUIRED)
        add_executable(dump dump.c)
        target_link_libraries(dump app::model)
        file(GENERATE OUTPUT data CONTENT $<TARGET_PROPERTY:app::model,STREAMPACK_DATA_DESTINATION>)
        """,
    )
    call("cmake", "-S", user, "-B", build, "-G", generator, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    assert dumped(build / "dump", prefix / (build / "data").read_text()) == contents(tensors)


@pytest.mark.parametrize(
    "line",
    [
        "streampack_add_model(my-model SOURCE m)",
        "streampack_add_model(model m)",
        "streampack_install_model(none)",
    ],
)
def test_a_wrong_call_in_cmake_shows_the_usage(tmp_path, package, line):
    (tmp_path / "CMakeLists.txt").write_text(
        f"{HEAD.replace(' C)', ' NONE)')}find_package(streampack)\n{line}"
    )
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", package]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode and f"usage: {line.partition('(')[0]}" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["model.mk", "Unix Makefiles", "Ninja"])
def test_a_retrain_leaves_no_object_behind(tmp_path, package, tool):
    project = project_with(
        tmp_path / "project",
        """
        add_subdirectory(out)
        add_executable(dump dump.c)
        target_link_libraries(dump model)
        find_package(streampack REQUIRED)
        streampack_install_model(model EXPORT models)
        install(EXPORT models DESTINATION lib/cmake/app)
        """,
    )
    (project / "Makefile").write_text(
        "model_BUILD_DIR := build\ninclude out/model.mk\nbuild/dump: dump.c $(model_LIBRARY)\n"
        "\t$(CC) $(model_CPPFLAGS) $^ -o $@\n"
    )
    out, build = project / "out", project / "build"
    for count in (1, 2):
        tensors = {f"w{index}": random(10 * count + index, 40, 40) for index in range(count)}
        streampack.build(save_model(tmp_path / "m.onnx", mlp(tensors)), out, embed="incbin", incremental=True)
        if tool != "model.mk" and count == 1:
            call("cmake", "-S", project, "-B", build, "-G", tool, package)
        call("make", "-C", project) if tool == "model.mk" else call("cmake", "--build", build)
        assert dumped(build / "dump") == contents(tensors)
        stems = {name.partition(".")[0] for name in objects_in(build)}
        assert stems - {"dump", "CMakeCCompilerId"} == {path.stem for path in out.glob("*.c")}
    if tool != "model.mk":
        call("cmake", "--install", build, "--prefix", tmp_path / "prefix")
        assert data_file(tmp_path / "prefix/share/model").read_bytes() == data_file(out).read_bytes()


@pytest.mark.slow
def test_the_meson_example(tmp_path, need_tool):
    need_tool("meson")
    source, build = (
        save_with_external_data(tmp_path / "my model.onnx", layers(3), "weights #1"),
        tmp_path / "a build",
    )
    call(
        "meson",
        "setup",
        build,
        ROOT / "docs/example-meson",
        f"-Dmodel={source}",
        f"--prefix={tmp_path / 'usr'}",
    )

    def assert_current(program):
        streampack.build(source, tmp_path / "reference", target="pack")
        assert call(program).strip() == streampack.inspect(tmp_path / "reference").source_checksum

    for seed in (7, 8):
        with (tmp_path / "weights #1").open("r+b") as file:
            file.write(random(seed, 40, 40).tobytes())
        call("ninja", "-C", build)
        assert_current(build / "check")
        assert "no work to do" in call("ninja", "-C", build)
    call("meson", "install", "-C", build)
    shutil.rmtree(build)
    assert_current(tmp_path / "usr/bin/check")


def test_a_depfile_tells_make_of_a_new_shard_in_a_folder(tmp_path):
    (source := tmp_path / "a $model").mkdir()
    save(source / "a.safetensors", layers(1))
    (tmp_path / "Makefile").write_text(
        "out.d:\n\tstreampack build 'a $$model' -o out --incremental --depfile $@\n-include out.d\n"
    )
    for names, is_due in ((["w0"], True), (["w0"], False), (["w0", "v"], True), (["w0"], True)):
        if "v" in names:
            save(source / "b.safetensors", {"v": random(1, 4)})
        else:
            (source / "b.safetensors").unlink(missing_ok=True)
        assert ("streampack build" in call("make", "out.d", cwd=tmp_path)) == is_due
        assert list(stored(tmp_path / "out")) == names


def test_a_depfile_replaces_no_other_file(tmp_path, out):
    source = save(tmp_path / "m", layers(1))
    with pytest.raises(streampack.OutputError, match="is not a depfile"):
        streampack.build(source, out, depfile=source)
    assert not out.exists()


def make_with_depfile(folder, source):
    """Gives a function that runs make, and says whether that ran the conversion."""
    (folder / "Makefile").write_text(
        'out.d:\n\tstreampack build "$$SOURCE" -o out --incremental --depfile $@\n-include out.d\n'
    )
    environment = os.environ | {"SOURCE": source}
    return lambda: "streampack build" in call("make", "out.d", cwd=folder, env=environment, timeout=30)


@pytest.mark.parametrize("name", ["epoch=3-step=9", "at 10:30; 5% a|b\\ c\n(1).x", "take[1]"])
def test_make_follows_a_source_whose_name_is_syntax_to_it(tmp_path, out, name):
    converts = make_with_depfile(tmp_path, name)
    save(tmp_path / "take1", layers(1))
    for count in (1, 2):
        save(tmp_path / name, layers(count))
        assert converts()
        assert stored(out) == contents(layers(count))
    assert not converts()


def test_a_path_that_make_would_take_for_a_member_of_an_archive(tmp_path, out):
    (tmp_path / "model (1)").mkdir()
    converts = make_with_depfile(tmp_path, "model (1)")
    save(tmp_path / "model (1)/a.safetensors", layers(1))
    assert [converts(), converts()] == [True, False]
    assert stored(out) == contents(layers(1))
    with pytest.raises(streampack.OutputError, match="make has no way to spell"):
        streampack.build(save(tmp_path / "m(1)", layers(1)), out, depfile=tmp_path / "other.d")


def test_make_follows_a_link_to_an_older_file(tmp_path, out):
    (folder := tmp_path / "models").mkdir()
    converts = make_with_depfile(tmp_path, "models/best")
    for path, count in [(save(folder / f"m{count}", layers(count)), count) for count in (1, 2)]:
        (folder / "best").unlink(missing_ok=True)
        (folder / "best").symlink_to(path.name)
        assert converts()
        assert stored(out) == contents(layers(count))
    assert not converts()


@pytest.mark.parametrize("source", ["runs/a", "runs/*/checkpoint-*"])
def test_make_notices_that_a_checkpoint_is_completed(tmp_path, out, source):
    converts = make_with_depfile(tmp_path, source)
    for step in (1, 2):
        (checkpoint := tmp_path / f"runs/a/checkpoint-{step}").mkdir(parents=True)
        save(checkpoint / "model.safetensors", layers(step))
        if step == 2:
            assert converts()
            assert stored(out) == contents(layers(1))
        (checkpoint / "trainer_state.json").write_text("{}")
        assert converts()
        assert stored(out) == contents(layers(step))


def test_a_makefile_that_converts_the_model_to_renew_model_mk(tmp_path, out):
    (tmp_path / "Makefile").write_text(
        f"include out/model.mk\ndump: {PROGRAMS / 'dump.c'} $(model_LIBRARY)\n"
        "\t$(CC) $(model_CPPFLAGS) $^ -o $@\n"
        "out/model.mk: m.onnx\n\tstreampack build m.onnx -o out --incremental\n"
    )
    for seed in (7, 8, 7):
        tensors = {**layers(3), "w1": random(seed, 40, 40)}
        save_model(tmp_path / "m.onnx", mlp(tensors))
        call("make", "-j2", cwd=tmp_path, timeout=60)
        assert dumped(tmp_path / "dump", out) == contents(tensors)
    assert "-Iout" not in call("make", cwd=tmp_path, timeout=60)
