"""Damage to an output folder, and folders that have travelled."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from readers import assert_whole_and_tidy, from_c
from support import (
    ROOT,
    cast,
    cli,
    contents,
    data_file,
    files,
    flip_byte,
    layers,
    mlp,
    random,
    run,
    save_model,
    stored,
)
from xxhash import xxh3_128_digest

import streampack
from streampack.core.blobs import Stamp
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.stamps import Stamps

MODEL = layers(3)
EDITED = MODEL | {"w1": random(9, 40, 40)}
FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def build(tmp_path, out, tensors=None, **options):
    source = tmp_path / "m.onnx"
    if tensors:
        save_model(source, mlp(tensors))
    return streampack.build(source, out, **{"dtype": "f16", "incremental": True, **options})


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "first byte": lambda path: flip_byte(path, 0),
    "last byte": lambda path: flip_byte(path, path.stat().st_size - 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        "*.manifest",
        "*.data",
        ".streampack/stamps",
        ".streampack/memos",
        "model.c",
        "tensor_*",
        "op_*",
        "model.onnx",
    ],
)
def test_verify_names_damage_and_the_next_build_mends_it(tmp_path, out, pattern, damage, changed):
    target = "onnx" if pattern == "model.onnx" else "c"
    build(tmp_path, out, MODEL, target=target)
    (victim,) = out.glob(pattern)
    DAMAGE[damage](victim)

    verification = streampack.verify(out)
    assert any(str(victim) in line for line in verification.problems + verification.notes)
    assert verification.ok == (victim.name in ("stamps", "memos") and damage == "deleted")
    build(tmp_path, out, EDITED if changed else None, target=target)
    assert_whole_and_tidy(out, cast(EDITED if changed else MODEL, np.float16))


@pytest.mark.parametrize("target", ["c", "onnx"])
def test_a_folder_without_manifest_and_stamps_is_still_ours(tmp_path, out, target):
    build(tmp_path, out, MODEL, target=target)
    (out / "model.manifest").unlink()
    shutil.rmtree(out / ".streampack")
    build(tmp_path, out, EDITED, target=target)
    assert_whole_and_tidy(out, cast(EDITED, np.float16))


@pytest.mark.parametrize("target", ["c", "onnx"])
def test_a_cut_data_file_and_no_manifest(tmp_path, out, target):
    build(tmp_path, out, MODEL, target=target)
    (out / "model.manifest").unlink()
    os.truncate(data_file(out), 100)
    assert "restored" in build(tmp_path, out, EDITED, target=target).notes[-1]
    assert_whole_and_tidy(out, cast(EDITED, np.float16))


def decay(out):
    """Like a failing disk: a byte changes, and the stamps still match."""
    flip_byte(data_file(out), 10)
    stamps = Stamps.load(out)
    outputs = {name: list(Stamp.at(out / name)) for name in stamps.outputs}
    stamps._replace(outputs=outputs).save(out, stamps.memos(out))


@pytest.mark.parametrize("finder", ["verify", "compact", "compacting build"])
def test_decay_is_mended_once_it_has_been_found(tmp_path, out, finder):
    build(tmp_path, out, MODEL)
    build(tmp_path, out, EDITED)
    if finder == "compacting build":
        os.link(data_file(out), tmp_path / "link")
    decay(out)
    if finder == "verify":
        assert not streampack.verify(out).ok
    elif finder == "compact":
        before = files(out)
        with pytest.raises(streampack.PackError, match="'w0' are damaged"):
            streampack.compact(out)
        assert files(out) == before
    final = EDITED | {"w2": random(8, 40, 40)}
    assert "damaged" in build(tmp_path, out, final).notes[0]
    assert_whole_and_tidy(out, cast(final, np.float16))


def restore_from_archive(old, new):
    archive = shutil.make_archive(str(new), "tar", old)
    new.mkdir()
    subprocess.run(["tar", "-xmf", archive, "-C", new], check=True)


TRAVELS = {
    "copied": lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy),
    "copied with times": shutil.copytree,
    "hard-linked": lambda old, new: shutil.copytree(old, new, copy_function=os.link),
    "symlinked": lambda old, new: shutil.copytree(old, new, copy_function=os.symlink),
    "moved": os.rename,
    "restored from a cache": restore_from_archive,
}


@pytest.mark.parametrize("travel", TRAVELS)
def test_a_folder_that_has_travelled_builds_on(tmp_path, out, travel):
    build(tmp_path, out, MODEL)
    before, new = files(out), tmp_path / "new"
    TRAVELS[travel](out, new)
    assert build(tmp_path, new).files_written == []
    assert build(tmp_path, new, EDITED).converted == 1
    assert_whole_and_tidy(new, cast(EDITED, np.float16))
    assert travel == "moved" or files(out) == before


def test_an_older_cache_unpacked_over_a_newer_build(tmp_path, out):
    build(tmp_path, out, MODEL)
    shutil.copytree(out, tmp_path / "cache")
    build(tmp_path, out, EDITED)
    shutil.copytree(tmp_path / "cache", out, dirs_exist_ok=True)
    build(tmp_path, out)
    assert stored(out) == from_c(out) == cast(EDITED, np.float16)
    assert streampack.verify(out, tmp_path / "m.onnx").ok


def test_a_newer_format_is_refused_and_left_alone(tmp_path, out):
    build(tmp_path, out, MODEL)
    content = (out / "model.manifest").read_bytes()
    (out / "model.manifest").write_bytes(content[:8] + struct.pack("<I", 3) + content[12:])
    before, source = files(out), tmp_path / "m.onnx"
    for arguments in (
        ["build", source, "-o", out],
        ["build", source, "-o", out, "--incremental", "--dtype", "f16"],
        *([command, out] for command in ("verify", "inspect", "compact")),
        ["diff", out, source],
    ):
        result = cli(*arguments)
        assert (result.returncode, "format version 3" in result.stderr) == (2, True)
    assert files(out) == before


# The fixture was built twice with --target onnx --dtype f16 --rule half=bf16: w1 changed in between.
RAMP = np.arange(1024, dtype=np.float32).reshape(32, 32) / 64
FIXTURE_SOURCE = {"w0": RAMP, "w1": -RAMP, "twin": RAMP, "half": RAMP + 1, "bias": RAMP[0]}
FIXTURE_STORED = contents(
    {name: FIXTURE_SOURCE[name].astype(np.float16) for name in ("w0", "w1", "twin")}
    | {"half": (RAMP + 1).astype(ml_dtypes.bfloat16), "bias": RAMP[0]}
)


def test_format_version_1_opens_and_builds_on(tmp_path, out):
    shutil.copytree(FIXTURE, out)
    assert stored(out) == FIXTURE_STORED
    assert streampack.verify(out).ok
    assert streampack.inspect(out).dead_bytes == 2048
    x = np.ones((1, 32), np.float32)
    expected = run(out / "model.onnx", x=x)

    assert build(tmp_path, out, FIXTURE_SOURCE, target="onnx", rule="half=bf16").converted == 0
    assert streampack.compact(out).bytes_freed > 2048
    assert stored(out) == FIXTURE_STORED
    np.testing.assert_array_equal(run(out / "model.onnx", x=x), expected)


def test_a_reader_written_from_the_docs():
    content = (FIXTURE / "model.manifest").read_bytes()
    assert struct.unpack_from("<8sI16s", content) == (b"SPACKMAN", 1, xxh3_128_digest(content[28:]))
    manifest = Manifest.FromString(content[28:])
    data, digest = (FIXTURE / manifest.data_file).read_bytes(), b""
    for commit in manifest.commits:
        for extent in (extent for extent in manifest.extents if commit.start <= extent.offset < commit.end):
            label = f"{extent.dtype}[{','.join(map(str, extent.shape))}]".encode()
            assert extent.checksum == xxh3_128_digest(
                label + xxh3_128_digest(data[extent.offset :][: extent.length])
            )
            digest += struct.pack("<QQ", extent.offset, extent.length) + extent.checksum
        digest = xxh3_128_digest(digest)
        assert data[commit.end - 32 : commit.end] == b"SPACKEND" + struct.pack("<Q", commit.end) + digest
    extents = {tensor.name: manifest.extents[tensor.extent] for tensor in manifest.tensors}
    found = {
        name: (at.dtype, tuple(at.shape), data[at.offset :][: at.length]) for name, at in extents.items()
    }
    assert found == FIXTURE_STORED
