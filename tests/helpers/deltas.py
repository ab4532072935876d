"""Two builds, a copy of the first, and the delta between them."""

import os
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

import streampack
from streampack.pack import manifest as manifests


class Shipment(NamedTuple):
    old: Path
    new: Path
    device: Path
    file: Path


def copy(folder, place):
    shutil.rmtree(place, ignore_errors=True)
    return shutil.copytree(folder, place, symlinks=True)


def ship(folder, before, *after, incremental=True, then=None, **options):
    """`then` has the options of the new build, if they differ."""
    shipment = Shipment(*(folder / name for name in ("old", "new", "device", "update.delta")))
    streampack.build(before, shipment.old, **options)
    copy(shipment.old, shipment.device)
    if incremental:
        copy(shipment.old, shipment.new)
    for source in after:
        streampack.build(source, shipment.new, incremental=incremental, **(then or options))
    streampack.delta(shipment.old, shipment.new, shipment.file)
    return shipment


def tree(folder):
    """All but the private records. Of a manifest, all but the files that its folder once had."""
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if name.endswith(".manifest"):
            found[name] = manifests.load(path)
            del found[name].obsolete[:]
        elif name.split("/")[0] != ".streampack":
            found[name] = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
    return found


def assert_arrived(shipment):
    assert tree(shipment.device) == tree(shipment.new)
    verification = streampack.verify(shipment.device)
    assert (verification.problems, verification.notes) == ([], [])


def seal(path, content):
    """With a checksum that matches, as a forger would write it."""
    path.write_bytes(bytes(content) + xxh3_128_digest(bytes(content)))


def forge(shipment, manifest, rest=b"", roles=b""):
    """A delta from the old build to any manifest, written from docs/updates.md."""
    body = manifest.SerializeToString(deterministic=True)
    start = shipment.file.read_bytes()[:28] + xxh3_128_digest(body) + struct.pack("<I", len(roles)) + roles
    seal(shipment.file, start + raw_text(body) + rest)


def raw_text(content):
    return struct.pack("<QBQII", len(content), 1, 0, 0, len(content)) + content
