"""Reading a committed pack through the engine, and checking its bytes."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Self

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from streampack.core import dtypes
from streampack.core.blobs import Blob, Stamp
from streampack.core.errors import PackError, name_some
from streampack.core.fingerprints import start_fingerprint
from streampack.core.tensors import View
from streampack.engine.reading import chunks
from streampack.engine.spans import Job
from streampack.engine.workers import Workers
from streampack.pack.containers import extents_by_file, files_with_weights, open_container
from streampack.pack.datafile import MARK_SIZE, DamagedDataError, mark, open_checked
from streampack.pack.manifest import has_data_file
from streampack.pack.manifest_pb2 import Extent, File, Manifest
from streampack.storage.files import LocalFile

_NO_FILE = Blob("an empty tensor", Stamp(0, 0, 0, 0, 0))


@dataclass
class StoredPack:
    manifest: Manifest
    # The files that hold weights, by the number that their extents have. A data file is number 0.
    files: dict[int, Blob]

    @classmethod
    def open(cls, folder: Path, manifest: Manifest) -> Self:
        """Fails unless each file of weights is there, and looks right from outside."""
        if has_data_file(manifest):
            descriptor = open_checked(folder, manifest)
            try:
                return cls(
                    manifest, {0: LocalFile(str(folder / manifest.data_file), Stamp.of(os.fstat(descriptor)))}
                )
            finally:
                os.close(descriptor)
        files = {
            number: container_blob(folder, manifest.files[number], extents)
            for number, extents in files_with_weights(manifest).items()
        }
        return cls(manifest, files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def identity(self) -> str:
        return xxh3_128_hexdigest(self.manifest.SerializeToString(deterministic=True))

    def numbers(self) -> dict[bytes | None, int]:
        """Of the extents that can be read, by key."""
        if has_data_file(self.manifest):
            return dict(zip(map(attrgetter("key"), self.manifest.extents), count()))
        extents = enumerate(self.manifest.extents)
        return {
            extent.key: number for number, extent in extents if extent.file in self.files or not extent.length
        }

    def view(self, extent: Extent) -> View:
        file = self.files[extent.file] if extent.length else _NO_FILE
        return View(dtypes.BY_NAME[extent.dtype], tuple(extent.shape), file, extent.offset)

    def damaged_extents(self, workers: Workers) -> list[int]:
        """Among those in `files`."""
        extents = self.manifest.extents
        numbers = [number for number, extent in enumerate(extents) if extent.file in self.files]
        results = workers.run([Job("", self.view(extents[number])) for number in numbers])
        return [
            number
            for number, digests in zip(numbers, results, strict=True)
            if digests.checksum != extents[number].checksum
        ]

    def faults(self, workers: Workers) -> list[str]:
        """One line for each part of the data file that differs from what was committed."""
        extents = self.manifest.extents
        names: dict[int, list[str]] = {}
        for tensor in self.manifest.tensors:
            names.setdefault(tensor.extent, []).append(tensor.name)
        parts = [
            f"tensor {name_some(names[number])}"
            if number in names
            else f"the dead extent at {extents[number].offset}"
            for number in self.damaged_extents(workers)
        ]
        return [f"{self.files[0].path}: {part} is damaged" for part in (*parts, *self._damaged_filler())]

    def _damaged_filler(self) -> Iterator[str]:
        extents = iter(self.manifest.extents)
        extent = next(extents, None)
        with (file := self.files[0]).open() as descriptor:
            for commit in self.manifest.commits:
                position = commit.start
                while extent is not None and extent.offset < commit.end:
                    gap = extent.offset - position
                    if file.read_at(descriptor, position, gap) != bytes(gap):
                        yield f"the padding at {position}"
                    position, extent = extent.offset + extent.length, next(extents, None)
                if file.read_at(descriptor, commit.end - MARK_SIZE, MARK_SIZE) != mark(commit):
                    yield f"the mark at {commit.end - MARK_SIZE}"


def container_blob(folder: Path, file: File, extents: Sequence[Extent]) -> Blob:
    with open_container(folder, file, extents) as (path, descriptor):
        return LocalFile(str(path), Stamp.of(os.fstat(descriptor)))


def intact_containers(
    folder: Path, manifest: Manifest, names: Collection[str], workers: Workers, known: Collection[str] = ()
) -> dict[int, Blob]:
    """Those of these containers that are right, by number. The tensors of `known` ones are not read."""
    found = {}
    for number, (file, extents) in enumerate(zip(manifest.files, extents_by_file(manifest), strict=True)):
        with suppress(PackError):
            blob = container_blob(folder, file, extents) if file.name in names else None
            # One that still has its staged name is not in place.
            if blob and Path(blob.path) == folder / file.name:
                found[number] = blob
    unknown = {number: blob for number, blob in found.items() if manifest.files[number].name not in known}
    for number in StoredPack(manifest, unknown).damaged_extents(workers):
        found.pop(manifest.extents[number].file, None)
    return found


def read_extent(data_file: Path, extent: Extent) -> Iterator[memoryview]:
    """A chunk at a time, for a target that renders it as text. Raises at the end if it was damaged."""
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
