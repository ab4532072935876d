"""Reading a pack from Python."""

import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streampack.core import dtypes
from streampack.core.errors import PackError, os_errors_as
from streampack.pack import manifest as manifests
from streampack.pack.datafile import open_checked
from streampack.pack.folder import as_path
from streampack.pack.manifest_pb2 import Manifest


class Pack(Mapping[str, NDArray[Any]]):
    """A read-only mapping of name to array, as stored, without copying.

    Arrays stay valid after `close` and through later builds. A tensor whose elements are
    smaller than a byte is a flat uint8 array of its packed bytes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        manifest, mapping = _map(manifests.find(as_path(path, "the output folder")))
        self._mapping: mmap.mmap | None = mapping
        self._extents = {tensor.name: manifest.extents[tensor.extent] for tensor in manifest.tensors}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if self._mapping is None:
            raise PackError("the pack is closed")
        extent = self._extents[name]
        stored = np.frombuffer(self._mapping, np.uint8, extent.length, extent.offset)
        dtype = dtypes.BY_NAME[extent.dtype]
        return stored if dtype.is_packed else stored.view(dtype.numpy()).reshape(tuple(extent.shape))

    def __contains__(self, name: object) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def close(self) -> None:
        # The last array that uses the mapping releases it.
        self._mapping = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(path: str | os.PathLike[str]) -> Pack:
    """Open the pack in an output folder."""
    return Pack(path)


def _map(manifest_path: Path) -> tuple[Manifest, mmap.mmap]:
    manifest = manifests.load(manifest_path)
    while True:
        try:
            descriptor = open_checked(manifest_path.parent, manifest)
            break
        except PackError:
            # A build may have replaced the data file since we read the manifest.
            stale, manifest = manifest, manifests.load(manifest_path)
            if manifest == stale:
                raise
    try:
        with os_errors_as(PackError, f"cannot map {manifest_path.with_name(manifest.data_file)}"):
            return manifest, mmap.mmap(descriptor, manifest.commits[-1].end, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)
