"""The example format of docs/architecture.md, installed as a package of its own."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, cast, cli, contents, layers, random, save, stored

import streampack

EXAMPLE = ROOT / "docs/example-format"
TENSORS = layers(20, (512, 512))

INTERRUPTED = """
import os, sys, streampack
from streampack.engine import resume
resume.CHECKPOINT_BYTES = 1
die = lambda done, due: done > 0.8 * due and os._exit(9)
streampack.build(*sys.argv[1:], target="flat", dtype="f16", max_memory="1M", progress=die)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has it."""
    folder = tmp_path_factory.mktemp("plugin")
    package = shutil.copytree(EXAMPLE, folder / "package")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", package], check=True, capture_output=True)
    return with_path(folder / "site")


def with_path(site):
    paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def build(environment, *arguments, **options):
    result = cli("build", *arguments, "--json", env=environment, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read_flat(path):
    content = path.read_bytes()
    start = 16 + int.from_bytes(content[8:16], "little")
    return contents(
        {
            name: np.frombuffer(content, dtype, np.prod(shape), start + offset).reshape(shape)
            for name, dtype, shape, offset in json.loads(content[16:start])
        }
    )


def test_it_is_short_and_uses_only_public_names():
    text = "".join(path.read_text() for path in EXAMPLE.glob("*.*"))
    assert len(text.splitlines()) < 100
    imports = [line for line in text.splitlines() if "import" in line and "streampack" in line]
    assert imports == ["from streampack import plugin"]


def test_it_writes_rebuilds_and_reads(installed, tmp_path, out):
    source = save(tmp_path / "m", TENSORS)
    flags = [source, "-o", out, "--target", "flat", "--dtype", "f16", "--flat-pad", "3", "--incremental"]
    assert build(installed, *flags)["converted"] == 20
    assert read_flat(out / "model.flat") == cast(TENSORS, np.float16)
    assert build(installed, *flags)["files_written"] == []

    save(source, changed := TENSORS | {"w7": random(99, 512, 512)})
    assert build(installed, *flags)["converted"] == 1
    assert read_flat(out / "model.flat") == cast(changed, np.float16)
    assert cli("verify", out, "--source", source, env=installed).returncode == 0

    build(installed, out / "model.flat", "-o", tmp_path / "back", "--target", "pack")
    assert stored(tmp_path / "back") == cast(changed, np.float16)
    # This process lacks the plugin.
    assert stored(out) == cast(changed, np.float16)
    assert streampack.verify(out).ok
    assert streampack.inspect(out).options["flat_pad"] == 3


def test_it_resumes(installed, tmp_path, out):
    source = save(tmp_path / "m", TENSORS)
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, source, out], env=installed).returncode == 9
    report = build(installed, source, "-o", out, "--target", "flat", "--dtype", "f16")
    assert report["bytes_resumed"] >= 0.6 * (20 << 20)
    assert read_flat(out / "model.flat") == cast(TENSORS, np.float16)


def test_its_option_is_like_any_other(installed, tmp_path):
    save(tmp_path / "m", layers(2))
    assert "--flat-pad BYTES" in cli("build", "--help", env=installed).stdout
    refused = cli("build", "m", "--flat-pad", "1", env=installed, cwd=tmp_path)
    assert "--target c does not use --flat-pad" in refused.stderr
    (tmp_path / "streampack.toml").write_text('source = "m"\ntarget = "flat"\nflat-pad = "1k"\n')
    build(installed, cwd=tmp_path)
    assert streampack.inspect(tmp_path / "streampack-out").options["flat_pad"] == 1024


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('no such library')", "no such library"),
        ("FORMAT = 3", "is no streampack.plugin.Format"),
        ("from streampack.plugin import Format; FORMAT = Format('zarr')", "takes the name 'zarr'"),
    ],
)
def test_a_broken_plugin_is_named_and_only_when_it_is_needed(tmp_path, out, code, cause):
    (record := tmp_path / "site/broken-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[streampack.formats]\nbroken = broken:FORMAT\n")
    (tmp_path / "site/broken.py").write_text(code)
    environment, source = with_path(tmp_path / "site"), save(tmp_path / "m", layers(1))
    build(environment, source, "-o", out)
    result = cli("build", source, "-o", out, "--target", "broken", env=environment)
    assert (result.returncode, "'broken'" in result.stderr, cause in result.stderr) == (2, True, True)
