"""An output folder in a repository, as git itself sees it."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from support import cli, layers, mlp, random, save, save_model, value

import streampack

TARGETS = ["c", "onnx", "pack", "mace-cpp", "mace", "safetensors", "zarr", "barracuda"]
# The developer's own settings, such as a global ignore file or LFS, must not count.
ENVIRONMENT = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")} | {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
}


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=True
    ).stdout


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Build")


def changes(folder):
    return git(folder, "status", "--porcelain", "--untracked-files=all").splitlines()


def attribute(folder, name, path):
    return git(folder, "check-attr", name, "--", path).strip().rpartition(": ")[2]


def graph(path, **changed):
    ends = {"inputs": [value("x", [1, 40])], "outputs": [value("y", [1, 40])]}
    return save_model(path, mlp(layers(2) | changed, **ends))


@pytest.fixture
def repository(tmp_path, need_tool):
    need_tool("git")
    git(tmp_path, "init", "-q", "repository")
    return tmp_path / "repository"


@pytest.mark.parametrize("target", TARGETS)
def test_a_clone_with_other_line_ends_verifies_and_stays_clean(repository, tmp_path, target):
    (repository / ".gitattributes").write_text("* text eol=crlf\n")
    streampack.build(graph(repository / "m.onnx"), repository / "out", target=target)
    source = shutil.move(repository / "m.onnx", tmp_path)
    commit(repository)
    assert not [name for name in git(repository, "ls-files").split() if "/.streampack" in name]
    git(tmp_path, "clone", "-q", "-c", "core.autocrlf=true", repository, clone := tmp_path / "clone")
    assert b"\r\n" in (clone / "out/.gitignore").read_bytes()

    assert streampack.verify(clone / "out", source).problems == []
    for _ in range(2):
        os.utime(source)
        report = streampack.build(source, clone / "out", target=target, incremental=True)
        assert (report.stale, report.converted, changes(clone)) == (False, 0, [])
    streampack.build(
        graph(tmp_path / "m.onnx", w1=random(9, 40, 40)), clone / "out", target=target, incremental=True
    )
    assert changes(clone)
    assert not [line for line in changes(clone) if ".git" in line or ".streampack" in line]


def test_objects_that_make_leaves_are_ignored(repository, need_tool):
    need_tool("make", "cc")
    streampack.build(graph(repository / "m.onnx"), repository / "out", tag="net")
    commit(repository)
    subprocess.run(["make", "-s", "-f", "net.mk"], cwd=repository / "out", check=True)
    assert (repository / "out/libnet.a").exists()
    assert changes(repository) == []


@pytest.mark.parametrize("target", ["c", "safetensors"])
def test_other_files_in_the_folder_are_treated_as_before(repository, tmp_path, target):
    names = ["main.c", "main.o", "op_mine.c", "notes.data", "other.safetensors", "lib/model.c", "lib/model.o"]
    (repository / "lib").mkdir()
    for name in names:
        (repository / name).write_text("mine\n")
    streampack.build(graph(tmp_path / "m.onnx"), repository, target=target)
    assert git(repository, "check-attr", "--all", "--", *names) == ""
    assert {f"?? {name}" for name in names} <= set(changes(repository))


def test_a_single_file_leaves_its_folder_alone(repository, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(source := tmp_path / "in.gguf", "llama")
    writer.add_tensor("w", random(0, 32, 32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    streampack.build(source, repository / "net [1].gguf")
    assert sorted(os.listdir(repository)) == [".git", ".net [1].gguf.streampack", "net [1].gguf"]
    commit(repository)
    git(tmp_path, "clone", "-q", "-c", "core.autocrlf=true", repository, clone := tmp_path / "clone")
    assert streampack.verify(clone / "net [1].gguf", source).problems == []
    assert not streampack.build(source, clone / "net [1].gguf", incremental=True).stale
    assert changes(clone) == []


def test_the_weights_of_a_folder_for_the_hub_go_to_lfs(repository, tmp_path):
    (source := tmp_path / "model").mkdir()
    save(source / "model.safetensors", layers(3))
    (source / "config.json").write_text('{\n"model_type": "x"\n}\n')
    (source / "tokenizer.json").write_text("{}" + " " * 10_000_000)
    streampack.build(source, repository, target="safetensors", max_shard_size=8000)
    filters = {path.name: attribute(repository, "filter", path.name) for path in repository.glob("[!.]*")}
    assert len([name for name in filters if name.endswith(".safetensors")]) == 3
    assert {name for name, found in filters.items() if found != "lfs"} == {
        "config.json",
        "model.safetensors.index.json",
    }
    assert attribute(repository, "text", "config.json") == "unset"


def test_the_users_own_files_stay(repository, tmp_path):
    (out := repository / "out").mkdir()
    (out / ".gitattributes").write_bytes(own := b"*.data filter=lfs\r\n")
    (tmp_path / "shared").write_bytes(b"# begin streampack\n# end streampack\n")
    (out / ".gitignore").symlink_to(tmp_path / "shared")
    source = graph(tmp_path / "m.onnx")
    assert ".gitattributes, which is your own" in cli("build", source, "-o", out).stderr
    assert streampack.build(source, out, dtype="f16").notes[1:] == []
    assert (out / ".gitattributes").read_bytes() == own
    assert (out / ".gitignore").read_bytes() == b"# begin streampack\n# end streampack\n"
    assert not [line for line in changes(repository) if ".streampack" in line]

    (out / ".gitattributes").write_bytes(own + b"# begin streampack\r\n# end streampack")
    streampack.compact(out)
    assert attribute(out, "text", "model.c") == "unset"


def test_lines_around_ours_survive_a_change_of_target(repository, tmp_path):
    streampack.build(source := graph(tmp_path / "m.onnx"), repository)
    path, head, tail = repository / ".gitattributes", b"\xef\xbb\xbf# caf\xe9\n", b"*.png binary\n"
    path.write_bytes(head + path.read_bytes() + tail)
    streampack.build(source, repository, target="onnx")
    assert path.read_bytes().startswith(head)
    assert path.read_bytes().endswith(tail)
    assert [attribute(repository, "text", name) for name in ("model.onnx", "model.c")] == [
        "unset",
        "unspecified",
    ]


def test_a_folder_without_them_is_not_stale_and_gets_them_from_a_delta(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    streampack.build(source := graph(tmp_path / "m.onnx"), old)
    for name in (".gitignore", ".gitattributes"):
        (old / name).unlink()
    shutil.rmtree(old / ".streampack")
    assert not streampack.build(source, old, check=True).stale
    assert streampack.verify(old).ok
    assert not list(old.glob(".*"))
    streampack.build(graph(source, w0=np.ones((40, 40), np.float32)), new, target="onnx")
    streampack.delta(old, new, tmp_path / "update")
    streampack.apply(tmp_path / "update", old)
    for name in (".gitignore", ".gitattributes"):
        assert (old / name).read_bytes() == (new / name).read_bytes()
