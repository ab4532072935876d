"""Reading a pack from Python."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streampack.core import dtypes
from streampack.core.blobs import Stamp
from streampack.core.errors import PackError, os_errors_as
from streampack.core.fingerprints import fingerprint_of_bytes
from streampack.pack import manifest as manifests
from streampack.pack.containers import files_with_weights, open_container
from streampack.pack.datafile import open_checked
from streampack.pack.folder import as_path
from streampack.pack.manifest_pb2 import Extent, Tensor
from streampack.pack.mapping import map_file, writable
from streampack.pack.stamps import unstamped_outputs

# Linux allows a process about 65,000 mappings. Further files are mapped when their tensors are asked for.
_MOST_MAPPED = 10_000


class Pack(Mapping[str, NDArray[Any]]):
    """A read-only mapping of name to array, as stored, without copying.

    Arrays stay valid after `close` and through later builds. A tensor whose elements are
    smaller than a byte is a flat uint8 array of its packed bytes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = manifests.find(as_path(path, "the output folder"))
        self._is_closed = False
        # A build renames its manifest before it touches the files of the last one. So if the manifest has not
        # changed since it was read, all that was opened in between belongs to it.
        while True:
            self._stamp = Stamp.at(self._path)
            try:
                self._load()
            except PackError:
                if Stamp.at(self._path) == self._stamp:
                    raise
            else:
                if Stamp.at(self._path) == self._stamp:
                    return

    def _load(self) -> None:
        manifest = self._manifest = manifests.load(self._path)
        self._extents = {tensor.name: manifest.extents[tensor.extent] for tensor in manifest.tensors}
        self._unchecked: set[str] = set()
        if manifests.has_data_file(manifest):
            descriptor = open_checked(self._path.parent, manifest)
            try:
                with os_errors_as(PackError, f"cannot map {self._path.with_name(manifest.data_file)}"):
                    self._mappings = {0: map_file(descriptor, manifest.commits[-1].end)}
            finally:
                os.close(descriptor)
        else:
            self._by_file = files_with_weights(manifest)
            self._mappings = {
                number: self._container(number) for number in islice(self._by_file, _MOST_MAPPED)
            }
            # Another save of the same model has the same header, so only a stamp or a hash tells them apart.
            doubtful = unstamped_outputs(
                self._path.parent, self._path.name, (file.name for file in manifest.files)
            )
            self._unchecked = {
                name for name, extent in self._extents.items() if manifest.files[extent.file].name in doubtful
            }

    def _container(self, number: int) -> memoryview:
        file = self._manifest.files[number]
        with open_container(self._path.parent, file, self._by_file[number]) as (_, descriptor):
            return map_file(descriptor, file.size)

    def _bytes(self, extent: Extent) -> memoryview:
        if not extent.length:
            return memoryview(b"")
        if (mapping := self._mappings.get(extent.file)) is None:
            mapping = self._container(extent.file)
            if Stamp.at(self._path) != self._stamp:
                raise PackError(f"{self._path.parent} was built again since it was opened; open it again")
        return mapping[extent.offset : extent.offset + extent.length]

    def __getitem__(self, name: str) -> NDArray[Any]:
        if self._is_closed:
            raise PackError("the pack is closed")
        extent = self._extents[name]
        stored, dtype = np.frombuffer(self._bytes(extent), np.uint8), dtypes.BY_NAME[extent.dtype]
        if name in self._unchecked:
            if fingerprint_of_bytes(dtype, tuple(extent.shape), stored.data) != extent.checksum:
                file = self._path.parent / self._manifest.files[extent.file].name
                raise PackError(f"{file} was edited or is out of date: {name!r} is not as it was built")
            self._unchecked.discard(name)
        return stored if dtype.is_packed else stored.view(dtype.numpy()).reshape(tuple(extent.shape))

    def torch(self, name: str) -> Any:
        """A torch tensor that shares the array's memory. Writing to it does not change the file."""
        import torch

        array, extent = self[name], self._extents[name]
        kind = getattr(torch, "uint8" if dtypes.BY_NAME[extent.dtype].is_packed else extent.dtype)
        if not array.size:
            return torch.empty(array.shape, dtype=kind)
        # torch has no read-only tensors, and a write to read-only memory would end the process.
        with os_errors_as(PackError, f"cannot map {name!r} for torch"):
            content = writable(array.reshape(-1).view(np.uint8).data, array.ctypes.data)
        return torch.frombuffer(content, dtype=kind).view(array.shape)

    def dequantize(self, name: str) -> NDArray[np.float32]:
        """A new array of the values that the tensor stands for, with its scales applied."""
        from streampack.pack.values import values_of

        row = self._rows[name]
        scales = self[self._manifest.tensors[row.scales].name] if row.HasField("scales") else None
        return values_of(name, self[name], self._extents[name], scales, row.scale_axis, self)

    @cached_property
    def _rows(self) -> dict[str, Tensor]:
        return {row.name: row for row in self._manifest.tensors}

    def __contains__(self, name: object) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def close(self) -> None:
        # The last array that uses a mapping releases it.
        self._is_closed, self._mappings = True, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(path: str | os.PathLike[str]) -> Pack:
    """Open the pack in an output folder."""
    return Pack(path)
