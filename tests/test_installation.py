"""The product as a user gets it. These tests download its dependencies."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, cast, files, layers, mlp, random, save_model, stored
from xxhash import xxh3_128_digest

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(
        not (os.environ.get("CI") or os.environ.get("STREAMPACK_DOWNLOAD")),
        reason="installing downloads packages; set STREAMPACK_DOWNLOAD=1",
    ),
]


def call(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path, need_tool):
    """A repository with the files as they are now, committed or not."""
    need_tool("git", "cc", "cmake")
    copy = tmp_path / "check out"
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    call("git", "init", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call(
        "git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "copy", cwd=copy
    )
    yield copy
    shutil.rmtree(tmp_path)


def test_installed_from_a_wheel_from_git_and_without_a_compiler(checkout, tmp_path, download):
    minilm = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/streampack"
    pip = python, "-m", "pip"
    call(
        sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=checkout
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    # A wheel that is built from the sdist also shows that this has all of the C files.
    call(*pip, "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-cp311-abi3-*.whl")
    repository = checkout.rename(tmp_path / "repository")
    no_compiler = {name: text for name, text in os.environ.items() if name != "CC"} | {
        "PATH": str(python.parent)
    }

    results = []
    for requirement, environment in (
        (wheel, None),
        (f"git+{repository.as_uri()}", None),
        (sdist, no_compiler),
    ):
        call(
            *pip,
            "install",
            *["--no-cache-dir"] * bool(environment),
            requirement,
            cwd=tmp_path,
            env=environment,
        )
        why = call(python, "-c", "from streampack import native; print(native.why_inactive())", cwd=tmp_path)
        assert "kernels are missing" in why if environment else why == "None\n"
        for dtype in ("f16", "bf16", "int8"):
            call(command, "build", minilm, "-o", dtype, "--dtype", dtype, cwd=tmp_path)
            results.append(
                {name: xxh3_128_digest(content) for name, content in files(tmp_path / dtype).items()}
            )
            assert results[-1] == results[(len(results) - 1) % 3]
            shutil.rmtree(tmp_path / dtype)

        out = tmp_path / f"out{len(results)}"
        for tensors, converted in ((layers(3), 3), ({**layers(3), "w1": random(9, 40, 40)}, 1)):
            save_model(tmp_path / "model.onnx", mlp(tensors))
            arguments = ["build", "model.onnx", "-o", out, "--dtype", "f16", "--incremental", "--json"]
            assert json.loads(call(command, *arguments, cwd=tmp_path))["converted"] == converted
            assert stored(out) == cast(tensors, np.float16)
        call("cc", "-c", *out.glob("*.c"), cwd=out)
        package = call(command, "--cmake-dir", cwd=tmp_path).strip()
        (tmp_path / "find.cmake").write_text(
            f'include("{package}/streampack-config.cmake")\nmessage(STATUS "${{STREAMPACK_EXECUTABLE}}")'
        )
        assert str(command) in call("cmake", "-P", "find.cmake", cwd=tmp_path)
        call(*pip, "uninstall", "--yes", "streampack", cwd=tmp_path)


def test_the_demo(checkout, tmp_path):
    shown = call(checkout / "scripts/demo", cwd=tmp_path)
    assert "stored 9 of 74 tensors" in shown
    assert "tensor layer1.weight: values changed" in shown
    assert "is intact" in shown

    save_model(tmp_path / "my model.onnx", mlp({"mine": random(0, 40, 40)}))
    shown = call(checkout / "scripts/demo", "my model.onnx", cwd=tmp_path)
    assert "mine" in shown
    assert "is up to date" in shown
