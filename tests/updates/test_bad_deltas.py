"""A wrong, damaged or forged delta gets a message, and changes nothing."""

import struct

import numpy as np
import pytest
import zstandard
from deltas import copy, forge, raw_text, seal, ship, tree
from support import layers, mlp, random, save_model, stored
from xxhash import xxh3_128_digest

import streampack
from streampack import DeltaError, OutputError, StreampackError
from streampack.pack import manifest as manifests

pytestmark = pytest.mark.usefixtures("no_waiting")

FIRST = layers(2, (8, 8))
SECOND = FIRST | {"w1": FIRST["w1"] * np.float32(1.001)}
NO_BASE = struct.pack("<I", 0xFFFFFFFF)


@pytest.fixture(params=["onnx", "safetensors"])
def shipment(request, tmp_path):
    sources = (save_model(tmp_path / f"{n}.onnx", mlp(model)) for n, model in enumerate([FIRST, SECOND]))
    return ship(tmp_path, *sources, target=request.param)


@pytest.fixture
def pack(tmp_path):
    return ship(tmp_path, FIRST, SECOND, target="pack")


def manifest_of(folder):
    return manifests.load(folder / "model.manifest")


def assert_refused(shipment, cause, kind=DeltaError):
    before = tree(shipment.device.parent)
    with pytest.raises(kind, match=cause):
        streampack.apply(shipment.file, shipment.device)
    assert tree(shipment.device.parent) == before


def test_a_delta_for_another_build(pack):
    streampack.build(FIRST | {"w0": random(5, 8, 8)}, pack.device, target="pack")
    assert_refused(pack, "is neither the build that")


def test_other_files(pack):
    for content in (b"", b"{}", (pack.old / "model.manifest").read_bytes()):
        pack.file.write_bytes(content)
        assert_refused(pack, "is not a delta")
    pack.file.unlink()
    assert_refused(pack, "No such file")


def test_a_newer_release(pack):
    content = pack.file.read_bytes()
    pack.file.write_bytes(content[:8] + struct.pack("<I", 2) + content[12:])
    assert_refused(pack, "from a newer release: it has format version 2")
    manifest = manifest_of(pack.new)
    manifest.extents[-1].dtype = "float3"
    pack.file.write_bytes(content)
    forge(pack, manifest)
    assert_refused(pack, "from a newer release: it has the dtype 'float3'")


def test_every_truncation_and_every_flipped_byte(shipment):
    content, before = shipment.file.read_bytes(), tree(shipment.device)
    for place in range(1, len(content)):
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :],
        ):
            shipment.file.write_bytes(damaged)
            with pytest.raises(DeltaError, match=r"truncated or damaged|not a delta|newer release"):
                streampack.apply(shipment.file, shipment.device)
    assert tree(shipment.device) == before


@pytest.mark.slow
def test_damage_behind_a_matching_checksum(shipment):
    content, old, refused = shipment.file.read_bytes()[:-16], tree(shipment.device), 0
    for place in (places := range(44, len(content), 3)):
        seal(shipment.file, content[:place] + bytes([content[place] ^ 0x81]) + content[place + 1 :])
        try:
            streampack.apply(shipment.file, shipment.device)
        except StreampackError:
            assert tree(shipment.device) == old, place
            refused += 1
        else:  # Some bits mean nothing.
            assert tree(shipment.device) == tree(shipment.new), place
            copy(shipment.old, shipment.device)
    assert refused > 0.9 * len(places)
    for changed in (content[:-1], content + b"\0"):
        seal(shipment.file, changed)
        assert_refused(shipment, "ends too early|holds more")


def with_file(pack, *names):
    manifest = manifest_of(pack.old)
    for name in names:
        manifest.files.add(name=name, checksum=xxh3_128_digest(b"text"))
    forge(pack, manifest, (NO_BASE + raw_text(b"text")) * len(names), bytes(len(names)))


def test_the_documented_format_is_enough_to_write_one(pack):
    with_file(pack, "notes/a.txt")
    streampack.apply(pack.file, pack.device)
    assert (pack.device / "notes/a.txt").read_bytes() == b"text"
    assert stored(pack.device) == stored(pack.old)


@pytest.mark.parametrize(
    "names",
    [
        ["../escaped"],
        ["a/../../escaped"],
        ["ABSOLUTE"],
        [".streampack/stamps"],
        ["model.manifest"],
        ["other.manifest/a"],
        ["model.0123456789abcdef.data"],
        ["a\0"],
        [""],
        ["a/" + "b" * 300],
        ["a", "a"],
        ["a/b", "a"],
    ],
    ids=lambda names: repr(names)[:30],
)
def test_names_that_no_build_has(pack, tmp_path, names):
    with_file(pack, *(name.replace("ABSOLUTE", str(tmp_path / "escaped")) for name in names))
    assert_refused(pack, "which no build has")


def test_a_link_does_not_lead_out_of_the_folder(pack, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (pack.device / "linked").symlink_to(tmp_path / "elsewhere")
    with_file(pack, "linked/a")
    assert_refused(pack, "did not write it", OutputError)


def test_a_delta_cannot_have_a_file_of_the_user_removed(pack):
    (pack.device / "mine").write_bytes(b"text")
    manifest = manifest_of(pack.old)
    manifest.obsolete.add(name="mine", checksum=xxh3_128_digest(b"text"))
    forge(pack, manifest)
    assert_refused(pack, "not one for this folder")


def test_absurd_sizes(pack):
    start = pack.file.read_bytes()[:44]
    manifest = manifest_of(pack.new)
    extent, commit = manifest.extents[-1], manifest.commits[-1]
    extent.shape[:], extent.length = [1 << 58], 1 << 60
    commit.end = extent.offset + extent.length + 32
    forge(pack, manifest)
    assert_refused(pack, "not enough space", OutputError)
    seal(pack.file, start + struct.pack("<IQ", 0, 1 << 40))
    assert_refused(pack, "its manifest would take")
    seal(pack.file, start + struct.pack("<I", 0xFFFFFFFF))
    assert_refused(pack, "ends too early")


def test_extents_that_overlap(shipment):
    manifest = manifest_of(shipment.new)
    manifest.extents[-1].offset -= 128
    forge(shipment, manifest)
    assert_refused(shipment, "contradicts itself")


def test_a_decompression_bomb(pack):
    bomb = zstandard.compress(bytes(1 << 20))
    assert len(bomb) < 64
    forge(pack, manifest_of(pack.new), NO_BASE + b"\2" + (struct.pack("<I", len(bomb)) + bomb) * 4)
    assert_refused(pack, "has the wrong size")


def test_a_manifest_that_its_target_cannot_render(pack):
    manifest = manifest_of(pack.old)
    manifest.options = manifest.options.replace('"pack"', '"flappie"')
    manifest.files.add(name="model.h", checksum=bytes(16))
    forge(pack, manifest, roles=b"\4")
    assert_refused(pack, "cannot render")
