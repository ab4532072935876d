"""A manifest without what is particular to its folder, so that equal builds have equal bytes."""

from pathlib import Path

from xxhash import xxh3_128_digest

from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.single_files import placed, unplaced


def portable(manifest: Manifest, folder: Path) -> Manifest:
    """An output that is one file gets the names that it would have in a folder."""
    copy, tag = Manifest(), options_of(manifest)["tag"]
    copy.CopyFrom(manifest)
    del copy.obsolete[:]
    copy.data_file = unplaced(folder, tag, copy.data_file)
    for file in copy.files:
        file.name = unplaced(folder, tag, file.name)
    return copy


def place(manifest: Manifest, folder: Path, tag: str) -> None:
    """Give a portable manifest the names that its files have in this folder."""
    manifest.data_file = placed(folder, tag, manifest.data_file)
    for file in manifest.files:
        file.name = placed(folder, tag, file.name)


def serialized(manifest: Manifest, folder: Path) -> bytes:
    """The entries of maps come last, by key, since each implementation of protobuf has its own order."""
    copy = portable(manifest, folder)
    entries = [Manifest(templates={key: text}) for key, text in sorted(copy.templates.items())]
    entries += [Manifest(metadata={key: text}) for key, text in sorted(copy.metadata.items())]
    copy.templates.clear()
    copy.metadata.clear()
    return b"".join(part.SerializeToString() for part in (copy, *entries))


def identity(content: bytes) -> bytes:
    """Of a serialized manifest. That holds a checksum of everything else, so this stands for the build."""
    return xxh3_128_digest(content)
