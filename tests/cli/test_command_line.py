import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest
from support import (
    COMMAND,
    cast,
    cli,
    data_file,
    files,
    flip_byte,
    layers,
    mlp,
    random,
    save,
    save_model,
    stored,
)

import streampack
from streampack import native


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "m.safetensors", layers(3))


def as_json(*arguments, code=0, **options):
    result = cli(*arguments, "--json", **options)
    assert result.returncode == code, result.stderr
    (line,) = result.stdout.splitlines()
    return json.loads(line)


def test_build_reports_what_it_did(source, tmp_path):
    report = as_json("build", source.name, "--dtype", "f16", cwd=tmp_path)
    out = tmp_path / "streampack-out"
    assert stored(out) == cast(layers(3), np.float16)
    assert [report[key] for key in ("tensors", "converted", "reused", "bytes_read")] == [3, 3, 0, 3 * 6400]
    assert report["bytes_appended"] == (out / report["data_file"]).stat().st_size
    assert sorted(report["files_written"]) == sorted(files(out))
    assert {"model.h", "model.c", "CMakeLists.txt", "model.mk"} < set(files(out))
    assert report["seconds"] > 0


def test_explain_gives_one_reason_for_each_thing(source, out):
    streampack.build(source, out)
    save(
        source,
        {"w0": random(9, 40, 40), "w1": random(1, 20, 80), "w2": random(2, 40, 40), "new": random(3, 2)},
    )
    (out / "model.h").unlink()
    result = cli("build", source, "-o", out, "--incremental", "--explain", "--rule", "w2=f16")
    assert {
        "tensor w0: values changed",
        "tensor w1: shape changed from [40, 40] to [20, 80]",
        "tensor w2: dtype changed from float32 to float16",
        "tensor new: new tensor",
        "file model.h: it was missing",
        "file model_index.c: its content changed",
    } < set(result.stdout.splitlines())
    assert "restored 'model.h'" in result.stderr


def test_a_dry_run_predicts_the_build_and_writes_nothing(source, out):
    for tensors in (layers(3), {**layers(4), "w0": random(9, 40, 40)}):
        save(source, tensors)
        before = out.exists() and files(out)
        predicted = as_json("build", source, "-o", out, "--incremental", "--dry-run")
        assert before == (out.exists() and files(out))
        done = as_json("build", source, "-o", out, "--incremental")
        assert predicted | {"seconds": 0, "dry_run": False} == done | {"seconds": 0}


def test_check_exits_1_while_the_output_is_stale(source, out):
    def check(*options):
        return cli("build", source, "-o", out, "--check", *options).returncode

    assert (check(), out.exists()) == (1, False)
    streampack.build(source, out)
    assert (check(), check("--dtype", "f16")) == (0, 1)
    source.touch()
    assert check() == 0
    save(source, layers(4))
    assert check() == 1


def test_inspect_a_source_and_an_output(tmp_path, out):
    source = save_model(tmp_path / "m.onnx", mlp(layers(2)))
    found = as_json("inspect", source)
    assert [(t["name"], t["dtype"], t["shape"], t["nbytes"]) for t in found["tensors"]] == [
        (name, "float32", [40, 40], 6400) for name in layers(2)
    ]
    assert found["ops"] == {"MatMul": 2}

    streampack.build(source, out, dtype="f16")
    streampack.build(save_model(source, mlp(layers(1))), out, dtype="f16", incremental=True)
    found = as_json("inspect", out)
    (tensor,) = found["tensors"]
    values = np.fromfile(out / tensor["file"], tensor["dtype"], 1600, offset=tensor["offset"])
    np.testing.assert_array_equal(values.reshape(tensor["shape"]), layers(1)["w0"].astype(np.float16))
    assert (found["live_bytes"], found["dead_bytes"]) == (3200, 3200)
    assert "w0  float16  [40, 40]  3.1 KiB" in cli("inspect", out).stdout


def test_names_cannot_steer_the_terminal(tmp_path):
    source = save(tmp_path / "m", {"\x1b[2Jé\n": random(0, 1)})
    assert cli("inspect", source).stdout.startswith("\\x1b[2Jé\\n  float32")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert cli("inspect", source, env=ascii_only).stdout.startswith("\\x1b[2J\\xe9\\n  float32")


def test_verify(source, out):
    streampack.build(source, out, dtype="f16")
    assert "is intact" in cli("verify", out, "--source", source).stdout
    save(source, {"w0": random(0, 40, 40), "w1": random(9, 40, 40), "new": random(0, 1)})
    assert as_json("verify", out, "--source", source, code=1)["problems"] == [
        "tensor 'w1' differs from the source",
        "tensor 'new' is only in the source",
        "tensor 'w2' is not in the source",
    ]
    flip_byte(data_file(out), 3300)
    result = cli("verify", out)
    assert result.returncode == 1
    assert "tensor 'w1' is damaged" in result.stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"),
        (b"just some text", "unknown format"),
        (b"<!DOCTYPE html><title>404</title>", "failed download"),
        (mlp(layers(1)).SerializeToString()[:3000], "truncated"),
        (None, "is missing"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_input_gets_exit_2_and_one_line(source, out, content, cause):
    streampack.build(source, out)
    before = files(out)
    source.unlink() if content is None else source.write_bytes(content)
    result = cli("build", source, "-o", out, "--incremental")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in line
    assert source.name in line
    assert files(out) == before


@pytest.mark.parametrize(
    "arguments",
    [[], ["build"], ["frobnicate"], ["build", "m", "--inc"], ["build", "m", "--jobs", "x"], ["verify", "."]],
)
def test_bad_usage_gets_exit_2_and_one_line(tmp_path, arguments):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_odd_paths(tmp_path):
    folder = tmp_path / os.fsdecode(b"-a b'$(x)\xff\n")
    folder.mkdir()
    save(tmp_path / "m", layers(1)).rename(folder / "[M].SafeTensors")
    for _ in range(2):
        assert cli("build", folder, "-o", folder / "é out", "--incremental", "--dtype", "f16").returncode == 0
    assert stored(folder / "é out") == cast(layers(1), np.float16)


def test_progress_shows_on_a_terminal_only(source, out):
    assert cli("build", source, "-o", out).stderr == ""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(
        [*COMMAND, "build", source, "-o", out], stderr=theirs, stdout=subprocess.DEVNULL, check=True
    )
    os.set_blocking(ours, False)
    shown = b""
    with contextlib.suppress(BlockingIOError):
        shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"/18.8k" in shown
    assert b"B/s" in shown


def modules_used(*arguments):
    program = "import sys; from streampack.cli.main import main; assert main() == 0; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    return set(output.splitlines()[-1].split())


def test_each_path_imports_only_what_it_needs(source, out):
    arguments = ["build", source, "-o", out, "--incremental", "--dtype", "f16"]
    first = modules_used(*arguments)
    assert "xxhash" in first
    assert not {"onnx", "tqdm", "numpy" if native.is_active() else ""} & first
    assert not {"numpy", "google.protobuf", "jinja2", "xxhash"} & modules_used(*arguments)
