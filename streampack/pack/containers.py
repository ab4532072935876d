"""Containers: a target's own files, which hold their tensors in place of a data file (format version 2)."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from streampack.core.errors import PackError, os_errors_as
from streampack.core.tensors import Tensor
from streampack.pack.folder import TEMPORARY_PREFIX
from streampack.pack.manifest_pb2 import Extent, File, Manifest

# Bytes as they are, a number of zeros, or the name of a tensor.
Piece = bytes | int | str

STAGED_PREFIX = TEMPORARY_PREFIX + "staged-"
_READ_SIZE = 1 << 20


class Container(NamedTuple):
    name: str  # relative to the output folder
    pieces: Sequence[Piece]
    # It describes the files in its folder and below, and holds no weights. While several files are being
    # replaced it is absent, so that readers fail instead of mixing two builds.
    is_index: bool = False
    # A reader would not notice that it is missing, so it stays until its successor is renamed over it.
    is_replaced_in_place: bool = False
    # It is one of `Contents.assets`.
    is_asset: bool = False


class Contents(NamedTuple):
    """What a writer has to place in its containers."""

    tensors: Mapping[str, Tensor]  # Only their dtypes and shapes are the writer's concern.
    metadata: Mapping[str, str]
    graph: bytes  # as from the writer's `lower`
    source_graph_checksum: bytes
    # Gives a value for each tensor, in order. Those with equal values have equal bytes, and only one of them
    # needs a place. It may have to read some tensors.
    identities: Callable[[], Sequence[Hashable]]
    # What the writer's `assets` gave, except where a file of the user's has the name.
    assets: Mapping[str, bytes]


def staged_path(folder: Path, file: File) -> Path:
    """Where a complete file waits for its rename. The name depends on its content, so it is never stale."""
    return folder / (STAGED_PREFIX + xxh3_128_hexdigest(file.name.encode() + file.key))


def extents_by_file(manifest: Manifest) -> list[list[Extent]]:
    found: list[list[Extent]] = [[] for _ in manifest.files]
    for extent in manifest.extents:
        found[extent.file].append(extent)
    return found


def files_with_weights(manifest: Manifest) -> dict[int, list[Extent]]:
    """The extents of each container that holds any weights, by its number."""
    numbered = enumerate(extents_by_file(manifest))
    return {number: extents for number, extents in numbered if any(extent.length for extent in extents)}


@contextmanager
def open_container(folder: Path, file: File, extents: Sequence[Extent]) -> Iterator[tuple[Path, int]]:
    """Its path and a descriptor, once its size and the bytes around its tensors are right."""
    with os_errors_as(PackError, f"cannot read {folder / file.name}"):
        # In this order, a rename between the two attempts cannot make both miss the new file.
        try:
            descriptor = os.open(path := staged_path(folder, file), os.O_RDONLY)
        except FileNotFoundError:
            descriptor = os.open(path := folder / file.name, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # An asset that is shorter has more likely been edited.
            if (size := os.fstat(descriptor).st_size) < file.size and not file.is_asset:
                raise PackError(f"{path} is truncated: it has {size} bytes of {file.size}")
            if size != file.size or _checksum_around(descriptor, size, extents) != file.checksum:
                raise PackError(f"{path} was edited or is out of date")
            yield path, descriptor
        finally:
            os.close(descriptor)


def _checksum_around(descriptor: int, size: int, extents: Sequence[Extent]) -> bytes:
    checksum, position = xxh3_128(), 0
    for start, stop in [
        *((extent.offset, extent.offset + extent.length) for extent in extents),
        (size, size),
    ]:
        for offset in range(position, start, _READ_SIZE):
            checksum.update(os.pread(descriptor, min(_READ_SIZE, start - offset), offset))
        position = stop
    return checksum.digest()
