"""Publishing a build whose weights are in containers, so that no moment shows files of two builds.

The manifest's rename is the commit. Until then the old files are untouched. From then on every new file is
complete, under its own name or a staged one, so the next build can finish the renames after a kill.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from streampack.core.blobs import Stamp
from streampack.core.interrupts import uninterrupted
from streampack.pack import manifest as manifests
from streampack.pack.commit import Transaction, is_metadata, remove_files, rename_files
from streampack.pack.containers import STAGED_PREFIX, Container, staged_path
from streampack.pack.folder import listing, subfolders, sync, temporary_path, write_file
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, checksum_of, is_behind_a_link


class ContainerTransaction(Transaction):
    def __init__(self, owned: Ownership, journal: Journal) -> None:
        super().__init__(owned, journal)
        self._files: list[File] = []
        # Indexes that have not changed, but have to go and come back.
        self._indexes: list[Container] = []

    def plan(
        self,
        manifest: Manifest,
        containers: Sequence[Container],
        changed: Collection[str],
        edited: Collection[str],
    ) -> None:
        """`changed` have been filled under temporary names. `edited` are not as the last build left them."""
        for file in (file for file in manifest.files if file.name in changed):
            before = self._owned.recorded.get(file.name)
            self._note_written(
                file.name, is_as_recorded=bool(before and before.key != file.key and file.name not in edited)
            )
        self._plan_removals(manifest)
        touched = [*changed, *self.changes.removed]
        folders = {"", *(inner for name in touched for inner in subfolders(name))} if len(touched) > 1 else ()
        for container in containers:
            if (
                container.is_index
                and container.name not in changed
                and os.path.dirname(container.name) in folders
            ):
                self._indexes.append(container)
                self.changes.written[container.name] = "it is absent while its files change"
        self._files = [file for file in manifest.files if file.name in self.changes.written]
        self._plan_manifest(manifest)

    def stage(self) -> None:
        for index in self._indexes:
            path = temporary_path(self._folder, index.name)
            path.unlink(missing_ok=True)
            write_file(path, (bytes(piece) for piece in index.pieces if not isinstance(piece, str)))
        self._stage_manifest()
        for file in self._files:
            sync(temporary_path(self._folder, file.name))

    @uninterrupted()
    def commit(self) -> None:
        folder = self._folder
        rename_files(
            folder,
            {staged_path(folder, file).name: temporary_path(folder, file.name) for file in self._files},
        )
        self._is_published = True
        self._commit_manifest()
        _publish(folder, self._files, self.changes.removed)
        self._remove_empty_folders()

    def _committed_temporaries(self) -> Iterable[str]:
        return [staged_path(self._folder, file).name for file in self._files] if self._is_published else ()


def finish_renames(manifest_path: Path) -> None:
    """Those of a killed build. This has to come before anything else is written."""
    folder = manifest_path.parent
    staged = {name for name in listing(folder) if name.startswith(STAGED_PREFIX)}
    if not staged or not manifest_path.is_file():
        return
    try:
        manifest = manifests.load(manifest_path)
    except manifests.DamagedManifestError:  # The build that follows replaces it.
        return
    committed = manifest_path.stat().st_ctime_ns

    def may_be_replaced(file: File) -> bool:
        """A file that was put there after the commit is the user's. The build that follows deals with it."""
        found = Stamp.at(folder / file.name)
        return (found is None or found.ctime_ns <= committed) and not is_behind_a_link(folder, file.name)

    waiting = [file for file in manifest.files if staged_path(folder, file).name in staged]
    if waiting and all(map(may_be_replaced, waiting)):
        with uninterrupted():
            _publish(folder, waiting, lingering_files(folder, manifest))


def lingering_files(folder: Path, manifest: Manifest) -> list[str]:
    """The generated files of earlier builds that a killed one did not remove."""
    current = {file.name for file in manifest.files}
    return [
        file.name
        for file in manifest.obsolete
        if file.checksum and file.name not in current and not is_behind_a_link(folder, file.name)
        if checksum_of(folder / file.name) == file.checksum
    ]


def _publish(folder: Path, files: Sequence[File], removed: Sequence[str]) -> None:
    indexes = [file for file in files if file.is_index]
    # One rename is atomic. With more, the model is incomplete in between, which its readers notice.
    if len(files) + len(removed) > 1:
        for level in _by_depth([*(file.name for file in indexes), *filter(is_metadata, removed)]):
            remove_files(folder, level)
        remove_files(folder, [*removed, *(file.name for file in files if not file.is_replaced_in_place)])
    else:
        remove_files(folder, removed)
    staged = {file.name: staged_path(folder, file) for file in files}
    for level in (
        [file.name for file in files if not file.is_index],
        *_by_depth(file.name for file in indexes)[::-1],
    ):
        rename_files(folder, {name: staged[name] for name in level})


def _by_depth(names: Iterable[str]) -> list[list[str]]:
    """The outermost first."""
    levels: dict[int, list[str]] = {}
    for name in names:
        levels.setdefault(name.count("/"), []).append(name)
    return [levels[depth] for depth in sorted(levels)]
