"""The product as a user gets it. These tests download its dependencies."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, cast, layers, mlp, random, save_model, stored

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(
        not (os.environ.get("CI") or os.environ.get("STREAMPACK_DOWNLOAD")),
        reason="installing downloads packages; set STREAMPACK_DOWNLOAD=1",
    ),
]


def call(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path, need_tool):
    """A repository with the files as they are now, committed or not."""
    need_tool("git", "cc")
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


def test_installed_from_a_wheel_and_from_git(checkout, tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/streampack"
    call(pip, "wheel", "--no-deps", checkout, cwd=tmp_path)
    repository = checkout.rename(tmp_path / "repository")

    for index, requirement in enumerate([*tmp_path.glob("*.whl"), f"git+{repository.as_uri()}"]):
        call(pip, "install", requirement, cwd=tmp_path)
        out = tmp_path / f"out{index}"
        for tensors, converted in ((layers(3), 3), ({**layers(3), "w1": random(9, 40, 40)}, 1)):
            save_model(tmp_path / "model.onnx", mlp(tensors))
            arguments = ["build", "model.onnx", "-o", out, "--dtype", "f16", "--incremental", "--json"]
            assert json.loads(call(command, *arguments, cwd=tmp_path))["converted"] == converted
            assert stored(out) == cast(tensors, np.float16)
        call("cc", "-c", *out.glob("*.c"), cwd=out)
        call(pip, "uninstall", "--yes", "streampack", cwd=tmp_path)
    assert index == 1


def test_the_demo(checkout, tmp_path):
    shown = call(checkout / "scripts/demo", cwd=tmp_path)
    assert "tensor layer1.weight: values changed" in shown
    assert "is intact" in shown

    save_model(tmp_path / "my model.onnx", mlp({"mine": random(0, 40, 40)}))
    shown = call(checkout / "scripts/demo", "my model.onnx", cwd=tmp_path)
    assert "mine" in shown
    assert "is up to date" in shown
