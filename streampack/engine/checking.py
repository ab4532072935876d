"""Reading a committed pack through the engine, and checking its bytes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Self

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from streampack.core import dtypes
from streampack.core.blobs import Blob, Stamp
from streampack.core.errors import name_some
from streampack.core.tensors import View
from streampack.engine.fingerprints import start_fingerprint
from streampack.engine.reading import chunks
from streampack.engine.spans import Job
from streampack.engine.workers import Workers
from streampack.pack.datafile import MARK_SIZE, DamagedDataError, mark, open_checked
from streampack.pack.manifest_pb2 import Extent, Manifest
from streampack.storage.files import LocalFile


@dataclass
class StoredPack:
    manifest: Manifest
    file: Blob

    @classmethod
    def open(cls, folder: Path, manifest: Manifest) -> Self:
        descriptor = open_checked(folder, manifest)
        try:
            return cls(manifest, LocalFile(str(folder / manifest.data_file), Stamp.of(os.fstat(descriptor))))
        finally:
            os.close(descriptor)

    @property
    def identity(self) -> str:
        return xxh3_128_hexdigest(self.manifest.SerializeToString(deterministic=True))

    def numbers(self) -> dict[bytes | None, int]:
        """Of the extents, by key."""
        return dict(zip(map(attrgetter("key"), self.manifest.extents), count()))

    def view(self, extent: Extent) -> View:
        return View(dtypes.BY_NAME[extent.dtype], tuple(extent.shape), self.file, extent.offset)

    def faults(self, workers: Workers) -> list[str]:
        """One line for each part of the data file that differs from what was committed."""
        extents = self.manifest.extents
        names: dict[int, list[str]] = {}
        for tensor in self.manifest.tensors:
            names.setdefault(tensor.extent, []).append(tensor.name)
        results = workers.run([Job("", self.view(extent)) for extent in extents])
        parts = [
            f"tensor {name_some(names[index])}" if index in names else f"the dead extent at {extent.offset}"
            for index, (extent, digests) in enumerate(zip(extents, results, strict=True))
            if digests.checksum != extent.checksum
        ]
        parts += self._damaged_filler()
        return [f"{self.file.path}: {part} is damaged" for part in parts]

    def _damaged_filler(self) -> Iterator[str]:
        extents = iter(self.manifest.extents)
        extent = next(extents, None)
        with self.file.open() as descriptor:
            for commit in self.manifest.commits:
                position = commit.start
                while extent is not None and extent.offset < commit.end:
                    gap = extent.offset - position
                    if self.file.read_at(descriptor, position, gap) != bytes(gap):
                        yield f"the padding at {position}"
                    position, extent = extent.offset + extent.length, next(extents, None)
                if self.file.read_at(descriptor, commit.end - MARK_SIZE, MARK_SIZE) != mark(commit):
                    yield f"the mark at {commit.end - MARK_SIZE}"


def read_extent(data_file: Path, extent: Extent) -> Iterator[memoryview]:
    """A chunk at a time, for a target that copies it. Raises at the end if the bytes were damaged."""
    file = LocalFile(str(data_file), Stamp.of(data_file.stat()))
    view = View(dtypes.BY_NAME[extent.dtype], tuple(extent.shape), file, extent.offset)
    checksum = start_fingerprint(view)
    with file.open() as descriptor:
        for chunk in chunks(view, descriptor, 0, view.count, mapped=False):
            checksum.update(xxh3_128_digest(chunk))
            yield chunk
    if checksum.digest() != extent.checksum:
        raise DamagedDataError(
            f"{data_file}: the bytes at {extent.offset} are damaged; build again to mend them"
        )
