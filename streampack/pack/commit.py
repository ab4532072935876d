"""Publishing a build. docs/format.md gives the order of the steps, and what it leaves after a kill."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from streampack.core.errors import is_resumable, name_some
from streampack.pack import manifest as manifests
from streampack.pack.folder import (
    is_data_name,
    remove_temporaries,
    subfolders,
    sync,
    temporary_path,
)
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, checksum_of
from streampack.pack.single_files import ABOVE


@dataclass
class Changes:
    # Each file to write, with the reason.
    written: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    restored: list[str] = field(default_factory=list)
    # Ours once, and no longer wanted, but the user may have put something else there.
    left: list[str] = field(default_factory=list)

    def notes(self, *, dry_run: bool) -> list[str]:
        verb = "would restore" if dry_run else "restored"
        restored, left = (
            [name.removeprefix(ABOVE) for name in names] for names in (self.restored, self.left)
        )
        notes = [f"{verb} {name_some(restored)}: missing, edited or out of date"] if restored else []
        if left:
            notes.append(
                f"left {name_some(left)}: no part of this build, but perhaps yours; if not, delete it"
            )
        return notes


class Transaction:
    """A subclass plans the changes, `stage` makes them durable under temporary names, and `commit` renames.

    Leaving the block before `commit` takes back what was written, unless the journal can resume it.
    """

    def __init__(self, owned: Ownership, journal: Journal) -> None:
        self._owned, self._folder, self._journal = owned, owned.folder, journal
        self.changes = Changes()
        # None if the folder has this manifest already.
        self._new_manifest: Manifest | None = None
        # From here on a reader may have seen the new manifest, so the bytes that it names must stay.
        self._is_published = False

    def __enter__(self) -> Self:
        if not self._journal.dry_run:
            remove_temporaries(self._folder, spare={*self._journal.files, *self._committed_temporaries()})
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        resumable = self._journal.files if is_resumable(kind) else ()
        if not self._journal.dry_run:
            with suppress(OSError):
                remove_temporaries(self._folder, spare={*resumable, *self._committed_temporaries()})

    def stage(self) -> None:
        """A full disk fails here at the latest."""
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def _committed_temporaries(self) -> Iterable[str]:
        """Those that the folder's manifest needs, if renaming them has failed."""
        return ()

    def _note_written(self, name: str, *, is_as_recorded: bool) -> None:
        """`is_as_recorded` tells whether the file there is the one that the previous manifest lists."""
        self._owned.refuse_foreign(name)
        exists = os.path.exists(self._folder / name)
        if name not in self._owned.recorded and not exists:
            self.changes.written[name] = "new file"
        elif is_as_recorded:
            self.changes.written[name] = "its content changed"
        else:
            self.changes.written[name] = "it was edited or out of date" if exists else "it was missing"
            self.changes.restored.append(name)

    def _plan_removals(self, manifest: Manifest) -> None:
        owned, changes = self._owned, self.changes
        unwanted = owned.names - set(manifests.file_names(manifest))
        for name in sorted(name for name in unwanted if not (self._folder / name).is_dir()):
            (changes.left if owned.was_replaced(name) else changes.removed).append(name)

    def _plan_manifest(self, manifest: Manifest, replaced: Iterable[File] = ()) -> None:
        """`replaced` are old files that only their checksums would show to be ours after a kill."""
        owned, changes = self._owned, self.changes
        if changes.removed or not _same_build(owned.previous, manifest):
            owned.refuse_foreign(owned.manifest_name)
            tag = manifests.options_of(manifest)["tag"]
            for name in changes.removed:
                checksum = None if is_data_name(name, tag) else checksum_of(self._folder / name)
                manifest.obsolete.add(name=name, checksum=checksum)
            manifest.obsolete.extend(replaced)
            self._new_manifest = manifest
            changes.written[owned.manifest_name] = "the build changed" if owned.previous else "new file"

    def _stage_manifest(self) -> None:
        if self._new_manifest is not None:
            manifests.write(
                path := temporary_path(self._folder, self._owned.manifest_name), self._new_manifest
            )
            sync(path)

    def _commit_manifest(self) -> None:
        if self._new_manifest is not None:
            name = self._owned.manifest_name
            rename_files(self._folder, {name: temporary_path(self._folder, name)})

    def _remove_empty_folders(self) -> None:
        """Also those that a killed build left."""
        earlier = self._owned.previous.obsolete if self._owned.previous else ()
        names = [*self.changes.removed, *(file.name for file in earlier)]
        # The longest come first, which puts inner ones before outer ones.
        for inner in sorted({inner for name in names for inner in subfolders(name)}, key=len, reverse=True):
            if (path := self._folder / inner).is_dir() and not path.is_symlink() and not os.listdir(path):
                path.rmdir()


def rename_files(folder: Path, temporaries: dict[str, Path]) -> None:
    """Durably, each to its name."""
    for name, temporary in temporaries.items():
        if "/" in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(temporary, folder / name)
    _sync_folders(folder, temporaries)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    present = [name for name in names if os.path.lexists(folder / name)]
    for name in present:
        (folder / name).unlink(missing_ok=True)
    _sync_folders(folder, present)


def is_metadata(name: str) -> bool:
    """Such a file is removed before those that it describes, lest a lost chunk be read as fill values."""
    return name.endswith(".json")


def _sync_folders(folder: Path, names: Iterable[str]) -> None:
    for inner in sorted(
        {inner for name in names for inner in ("", os.path.dirname(name), *subfolders(name))}, reverse=True
    ):
        sync(folder / inner)


def _same_build(previous: Manifest | None, manifest: Manifest) -> bool:
    if previous is None or previous.commits[-1:] != manifest.commits[-1:]:
        return False
    settled = Manifest()
    settled.CopyFrom(previous)
    del settled.obsolete[:]
    # The order of the options means nothing, and differs between releases.
    if manifests.options_of(previous) == manifests.options_of(manifest):
        settled.options = manifest.options
    return settled == manifest
