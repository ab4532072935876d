"""The manifest file: protobuf behind a magic, a format version and a checksum."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from xxhash import xxh3_128, xxh3_128_digest

from streampack.core import dtypes
from streampack.core.errors import PackError, os_errors_as
from streampack.pack.folder import (
    DATA_NAME,
    MANIFEST_SUFFIX,
    check_encodable,
    listing,
    manifest_candidates,
    write_at,
    write_file,
)
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.single_files import ABOVE, is_own_file, records_folder
from streampack.pack.stamps import Stamps

# Version 1 has a data file, and version 2 has its extents in the target's own files.
NEWEST_VERSION = 2
MAGIC = b"SPACKMAN"
_HEADER = struct.Struct("<8sI16s")
_ROWS_AT_ONCE = 16_384


class DamagedManifestError(PackError):
    """Damaged or missing. Unlike a manifest from a newer release, this one may be replaced."""


def write(path: Path, manifest: Manifest) -> None:
    """To a new file. It is encoded in pieces, since all at once takes twice its size in memory."""
    checksum = xxh3_128()

    def pieces() -> Iterator[bytes]:
        yield bytes(_HEADER.size)
        for part in _parts(manifest):
            checksum.update(piece := part.SerializeToString(deterministic=True))
            yield piece

    write_file(path, pieces())
    descriptor = os.open(path, os.O_WRONLY)
    try:
        header = _HEADER.pack(MAGIC, 1 if has_data_file(manifest) else 2, checksum.digest())
        write_at(descriptor, memoryview(header), 0)
    finally:
        os.close(descriptor)


def _parts(manifest: Manifest) -> Iterator[Manifest]:
    """Their encodings, one after the other, are that of the whole."""
    if max(len(manifest.extents), len(manifest.tensors)) <= _ROWS_AT_ONCE:
        yield manifest
        return
    for field, value in manifest.ListFields():
        if field.name in ("extents", "tensors"):
            for start in range(0, len(value), _ROWS_AT_ONCE):
                yield Manifest(**{field.name: value[start : start + _ROWS_AT_ONCE]})
        else:
            yield Manifest(**{field.name: value})


def load(path: Path, *, is_stamped: bool = False) -> Manifest:
    """A stamp shows that it is as this release wrote it."""
    with os_errors_as(PackError, f"cannot read {path}"):
        content = path.read_bytes()

    def damaged(cause: str) -> DamagedManifestError:
        return DamagedManifestError(f"{path} is damaged ({cause}); build again to replace it")

    if len(content) < _HEADER.size or not content.startswith(MAGIC):
        raise damaged("it lacks a manifest's header")
    _, version, checksum = _HEADER.unpack_from(content)
    if version > NEWEST_VERSION:
        raise _from_a_newer_release(
            path, f"format version {version}, and this one reads up to {NEWEST_VERSION}"
        )
    body: Any = memoryview(content)[_HEADER.size :]
    if version < 1 or xxh3_128_digest(body) != checksum:
        raise damaged("its checksum does not match")
    try:
        manifest = Manifest.FromString(body)
    except DecodeError:
        raise damaged("it does not parse") from None
    if not is_stamped:
        if unknown := {extent.dtype for extent in manifest.extents} - dtypes.BY_NAME.keys():
            raise _from_a_newer_release(path, f"the dtype {min(unknown)!r}")
        if manifest.data_file.startswith(ABOVE) and not is_own_file(path.parent, manifest.data_file):
            name = manifest.data_file.removeprefix(ABOVE)
            raise DamagedManifestError(
                f"{path} describes {name!r}; a copy must keep that name, or be built again"
            )
        if has_data_file(manifest) != (version == 1) or not is_consistent(manifest, path.parent):
            raise damaged("it contradicts itself")
    check_encodable(file.name for file in manifest.files)
    return manifest


def _from_a_newer_release(path: Path, what: str) -> PackError:
    return PackError(
        f"{path} is from a newer release: it has {what}; upgrade streampack, or use another folder"
    )


def has_data_file(manifest: Manifest) -> bool:
    return len(manifest.commits) > 0


def is_consistent(manifest: Manifest, folder: Path) -> bool:
    # A build deletes the files named here, so none may lead out of the folder.
    paths = [file.name for file in (*manifest.files, *manifest.obsolete)]
    names = [part for path in paths if not is_own_file(folder, path) for part in path.split("/")]
    if has_data_file(manifest):
        names.append(manifest.data_file)
        sizes = [manifest.commits[-1].end]
    elif manifest.data_file in paths:
        sizes = [file.size for file in manifest.files]
    else:
        return False
    extents, tensors = len(manifest.extents), len(manifest.tensors)
    return (
        all(name and not name.startswith(".") and "/" not in name and "\0" not in name for name in names)
        and all(tensor.extent < extents and tensor.scales < tensors for tensor in manifest.tensors)
        and all(
            extent.length == dtypes.BY_NAME[extent.dtype].shape_nbytes(extent.shape[:])
            and extent.file < len(sizes)
            and extent.offset + extent.length <= sizes[extent.file]
            for extent in manifest.extents
        )
    )


def options_of(manifest: Manifest) -> dict[str, Any]:
    options: dict[str, Any] = json.loads(manifest.options)
    return options


def scale_names(manifest: Manifest) -> set[str]:
    """The tensors that quantizing added."""
    return {manifest.tensors[tensor.scales].name for tensor in manifest.tensors if tensor.HasField("scales")}


def file_names(manifest: Manifest) -> list[str]:
    """Every file of the build."""
    own_name = options_of(manifest)["tag"] + MANIFEST_SUFFIX
    return list(dict.fromkeys([own_name, manifest.data_file, *(file.name for file in manifest.files)]))


def has_magic(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def find(path: Path) -> Path:
    """The manifest of an output folder, given the folder or the manifest itself."""
    with os_errors_as(PackError, f"cannot read {path}"):
        if path.suffix == MANIFEST_SUFFIX and path.is_file():
            return path
        if path.name and not path.is_dir() and records_folder(path).is_dir():
            path = records_folder(path)
        if not path.exists():
            raise PackError(f"{path} does not exist")
        if not path.is_dir():
            raise PackError(
                f"{path} is not an output folder, and has no {records_folder(path).name} beside it"
            )
        named = manifest_candidates(path)
        found = list(filter(has_magic, named)) or named
        tags = [match[1] for name in listing(path) if (match := DATA_NAME.fullmatch(name))]
        tags += [
            name.removesuffix(MANIFEST_SUFFIX)
            for name in Stamps.load(path).outputs
            if name.endswith(MANIFEST_SUFFIX)
        ]
    if tags and not found:
        raise DamagedManifestError(f"{path / tags[0]}{MANIFEST_SUFFIX} is missing; build again to replace it")
    if not found:
        raise PackError(f"{path} holds no manifest (<tag>{MANIFEST_SUFFIX}); run streampack build first")
    if len(found) > 1:
        raise PackError(f"{path} holds several manifests ({found[0].name}, {found[1].name}); name one")
    return found[0]
