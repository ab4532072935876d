"""A committed build as a delta sees it: where its texts and tensors lie, and what it shares with another."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from streampack.core import dtypes
from streampack.core.errors import DeltaError, PackError
from streampack.core.fingerprints import CHUNK
from streampack.engine.checking import StoredPack, container_blob
from streampack.engine.workers import Workers
from streampack.pack.containers import extents_by_file
from streampack.pack.manifest import has_data_file, options_of
from streampack.pack.manifest_pb2 import Extent, File, Manifest
from streampack.pack.ownership import checksum_of, is_behind_a_link, link_checksum
from streampack.updates import naming
from streampack.updates.texts import FileText

# Extents with equal contents have equal bytes.
Content = tuple[bytes, str, tuple[int, ...]]


class Build:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.tag: str = options_of(manifest)["tag"]
        self.serialized = naming.serialized(manifest, folder)
        self.identity = naming.identity(self.serialized)

    @cached_property
    def texts(self) -> dict[int, FileText]:
        """By the number of their file. A link has none."""
        return self._checked_texts()

    def _checked_texts(self) -> dict[int, FileText]:
        files = self.manifest.files
        if has_data_file(self.manifest):
            if wrong := self.wrong_generated_files:
                raise self.wrong_file(wrong[0])
            paths = {n: self.folder / f.name for n, f in enumerate(files) if not is_link(self.manifest, f)}
            return {number: FileText(path, path.stat().st_size) for number, path in paths.items()}
        return {
            number: FileText(Path(container_blob(self.folder, file, extents).path), file.size, extents)
            for number, (file, extents) in enumerate(zip(files, extents_by_file(self.manifest), strict=True))
        }

    @cached_property
    def text_by_checksum(self) -> dict[bytes, FileText]:
        return {self.manifest.files[number].checksum: text for number, text in self.texts.items()}

    @cached_property
    def extent_by_content(self) -> dict[Content, Extent]:
        return {content_of(extent): extent for extent in self.manifest.extents}

    @cached_property
    def wrong_generated_files(self) -> list[File]:
        return [file for file in self.manifest.files if checksum_of(self.folder / file.name) != file.checksum]

    def path_of(self, extent: Extent) -> Path:
        return self._data_file if has_data_file(self.manifest) else self.texts[extent.file].path

    @cached_property
    def _data_file(self) -> Path:
        return Path(StoredPack.open(self.folder, self.manifest).files[0].path)

    def check_texts(self) -> None:
        """The weights are left unread."""
        if has_data_file(self.manifest):
            StoredPack.open(self.folder, self.manifest)
        self.texts = self._checked_texts()

    def check_weights(self, workers: Workers) -> None:
        """Read the data file, or every container."""
        files = self.manifest.files
        if linked := [file.name for file in files if is_behind_a_link(self.folder, file.name)]:
            raise PackError(f"{self.folder / linked[0]} lies behind a link, and so belongs to another folder")
        if has_data_file(self.manifest):
            if faults := StoredPack.open(self.folder, self.manifest).faults(workers):
                raise PackError(faults[0])
        else:
            # One that still has its staged name is not in place.
            wrong = [n for n, text in self.texts.items() if text.path != self.folder / files[n].name]
            damaged = StoredPack.open(self.folder, self.manifest).damaged_extents(workers)
            if wrong := wrong or [self.manifest.extents[number].file for number in damaged]:
                raise self.wrong_file(files[wrong[0]])

    def lacks(self, new: Manifest) -> list[int]:
        """The extents that a delta holds: the first with each content that this build does not have."""
        first: dict[Content, int] = {}
        for number, extent in enumerate(new.extents):
            if (content := content_of(extent)) not in self.extent_by_content:
                first.setdefault(content, number)
        return list(first.values())

    def wrong_file(self, file: File) -> PackError:
        path = self.folder / file.name
        if is_link(self.manifest, file):
            link = f"a symbolic link to {self.manifest.data_file}"
            return PackError(f"{path} must be {link}; copy the folder with 'cp -a' or tar")
        state = "was edited or is out of date" if path.exists() else "is missing"
        return PackError(f"{path} {state}; put the build's own file back, or finish a killed build or apply")


def content_of(extent: Extent) -> Content:
    return extent.checksum, extent.dtype, tuple(extent.shape)


def layout_of(extent: Extent) -> tuple[int, Content]:
    return extent.offset, content_of(extent)


def is_link(manifest: Manifest, file: File) -> bool:
    return has_data_file(manifest) and file.checksum == link_checksum(manifest.data_file)


def chunks_of(extent: Extent) -> Iterator[tuple[int, int]]:
    """The start in the extent and the size of each piece that its checksum hashes."""
    size = dtypes.BY_NAME[extent.dtype].nbytes(CHUNK)
    return ((start, min(size, extent.length - start)) for start in range(0, extent.length, size))


def shares_data_file(old: Manifest, new: Manifest) -> bool:
    return has_data_file(old) and has_data_file(new) and old.data_file == new.data_file


def refuse_forks(old: Manifest, new: Manifest) -> None:
    """If both name one data file, one must continue the other. Otherwise no order of renames is safe."""
    if not shares_data_file(old, new):
        return
    shorter, longer = sorted((old, new), key=lambda manifest: len(manifest.commits))
    end = shorter.commits[-1].end
    common = [layout_of(extent) for extent in longer.extents if extent.offset < end]
    if longer.commits[: len(shorter.commits)] != shorter.commits[:] or common != [
        layout_of(extent) for extent in shorter.extents
    ]:
        raise DeltaError(
            f"the old and the new build have each appended something else to {new.data_file}; "
            "run streampack compact on the new one, and make the delta again"
        )
