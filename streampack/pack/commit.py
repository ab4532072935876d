"""Publishing a build, in the one order that leaves the old model or the new one after a kill."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from xxhash import xxh3_128_digest

from streampack.core.errors import name_some
from streampack.core.interrupts import uninterrupted
from streampack.pack import manifest as manifests
from streampack.pack.copies import Copy, write_copies
from streampack.pack.datafile import DataWriter
from streampack.pack.folder import (
    is_data_name,
    remove_temporaries,
    subfolders,
    sync,
    temporary_path,
    write_file,
)
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, link_checksum


class Link(NamedTuple):
    """A symbolic link to the data file."""

    target: str


class GeneratedFile(NamedTuple):
    name: str
    content: bytes | Copy | Link
    # Index files refer to the others, so they are renamed last.
    is_index: bool
    # Its old version would give wrong numbers with the new versions of the others, so that goes first.
    misleads: bool = False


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
        notes = (
            [f"{verb} {name_some(self.restored)}: missing, edited or out of date"] if self.restored else []
        )
        if self.left:
            notes.append(
                f"left {name_some(self.left)}: no part of this build, but perhaps yours; if not, delete it"
            )
        return notes


class Transaction:
    """Leaving the block before `commit` takes back what was written, unless the journal can resume it."""

    def __init__(self, owned: Ownership, data: DataWriter, journal: Journal) -> None:
        self._journal = journal
        self._owned = owned
        self._folder = owned.folder
        self._data = data
        self._data_name = ""
        self._files: list[GeneratedFile] = []
        self._manifest: tuple[bytes, ...] = ()
        self._changes = Changes()
        self._published = False

    def __enter__(self) -> Self:
        if not self._data.dry_run:
            remove_temporaries(self._folder, spare=self._data.path if self._data.is_resumed else None)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        resumable = kind is KeyboardInterrupt and self._journal.holds_output
        self._data.close(keep=self._published or resumable)
        if not self._data.dry_run:
            with suppress(OSError):
                remove_temporaries(self._folder, spare=self._data.path if resumable else None)

    def plan(
        self,
        manifest: Manifest,
        files: Sequence[GeneratedFile],
        progress: Callable[[int, int], None] = lambda done, due: None,
    ) -> Changes:
        """Compare with the folder, and complete the manifest with the list of files."""
        owned, changes = self._owned, self._changes
        self._data_name = manifest.data_file
        if self._data.has_content:
            changes.written[manifest.data_file] = "new data file" if self._data.is_new else "appended"
        recorded = {file.name: file.checksum for file in owned.previous.files} if owned.previous else {}
        copied = self._copy_changed(files, progress)
        for file in files:
            found = owned.checksum(file.name)
            if isinstance(file.content, bytes):
                entry = manifest.files.add(name=file.name, checksum=xxh3_128_digest(file.content))
            elif isinstance(file.content, Link):
                entry = manifest.files.add(name=file.name, checksum=link_checksum(file.content.target))
            else:
                checksum = copied.get(file.name, found)
                entry = manifest.files.add(name=file.name, checksum=checksum, key=file.content.key)
            if found == entry.checksum:
                continue
            owned.refuse_foreign(file.name)
            self._files.append(file)
            if file.name not in recorded and not found:
                changes.written[file.name] = "new file"
            elif found and found == recorded.get(file.name):
                changes.written[file.name] = "its content changed"
            else:
                changes.written[file.name] = "it was edited or out of date" if found else "it was missing"
                changes.restored.append(file.name)

        kept = {owned.manifest_name, manifest.data_file, *(file.name for file in files)}
        for name in sorted(name for name in owned.names - kept if not (self._folder / name).is_dir()):
            (changes.left if owned.was_replaced(name) else changes.removed).append(name)
        if changes.removed or not _same_build(owned.previous, manifest):
            owned.refuse_foreign(owned.manifest_name)
            manifest.obsolete.extend(self._obsolete(name, manifest) for name in changes.removed)
            self._manifest = manifests.encode(manifest)
            changes.written[owned.manifest_name] = "the build changed" if owned.previous else "new file"
        return changes

    def _copy_changed(
        self, files: Sequence[GeneratedFile], progress: Callable[[int, int], None]
    ) -> dict[str, bytes]:
        """Write the large files under temporary names now, since their checksums go into the manifest."""
        previous = self._owned.previous
        recorded = {(file.name, file.key): file.checksum for file in previous.files} if previous else {}
        copies = {
            name: content
            for name, content, *_ in files
            if isinstance(content, Copy)
            and recorded.get((name, content.key), b"") != self._owned.checksum(name)
        }
        if self._data.dry_run:
            return {name: recorded.get((name, copy.key), b"") for name, copy in copies.items()}
        return write_copies(self._folder, self._data.path, copies, progress)

    def _obsolete(self, name: str, manifest: Manifest) -> File:
        is_data = is_data_name(name, manifests.options_of(manifest)["tag"])
        return File(name=name, checksum=None if is_data else self._owned.checksum(name))

    def stage(self) -> None:
        """Write every changed file under a temporary name. A full disk fails here at the latest."""
        self._data.sync()
        contents: dict[str, tuple[bytes, ...]] = {
            file.name: (file.content,) for file in self._files if isinstance(file.content, bytes)
        }
        if self._manifest:
            contents[self._owned.manifest_name] = self._manifest
        for name, content in contents.items():
            write_file(temporary_path(self._folder, name), *content)
        links = {file.name: file.content for file in self._files if isinstance(file.content, Link)}
        for name, link in links.items():
            temporary_path(self._folder, name).symlink_to(link.target)
        # Syncing after all the writes lets the file system share one journal commit.
        for name in {
            **dict.fromkeys(file.name for file in self._files if file.name not in links),
            **contents,
        }:
            sync(temporary_path(self._folder, name))

    @uninterrupted()
    def commit(self) -> None:
        # Set first: if a manifest may have been seen, its bytes must stay.
        self._published = True
        if self._data.is_new:
            os.replace(self._data.path, self._folder / self._data_name)
            sync(self._folder)
        self._rename([self._owned.manifest_name] if self._manifest else [])
        if not all(file.is_index for file in self._files):
            self._remove(
                [file.name for file in self._files if file.misleads and file.name in self._owned.names]
            )
        self._rename([file.name for file in self._files if not file.is_index])
        self._rename([file.name for file in self._files if file.is_index])
        # What describes other files goes before them: zarr would read a lost chunk as fill values.
        self._remove([name for name in self._changes.removed if name.endswith(".json")])
        self._remove([name for name in self._changes.removed if not name.endswith(".json")])
        # Also those that a killed build left empty. Longest first, which puts inner ones before outer ones.
        earlier = [*self._changes.removed, *(file.name for file in self._earlier_obsolete())]
        for inner in sorted({inner for name in earlier for inner in subfolders(name)}, key=len, reverse=True):
            if (path := self._folder / inner).is_dir() and not path.is_symlink() and not os.listdir(path):
                path.rmdir()

    def _earlier_obsolete(self) -> Iterable[File]:
        return self._owned.previous.obsolete if self._owned.previous else ()

    def _rename(self, names: list[str]) -> None:
        for name in names:
            if "/" in name:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(temporary_path(self._folder, name), self._folder / name)
        self._sync_folders_of(names)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            (self._folder / name).unlink(missing_ok=True)
        self._sync_folders_of(names)

    def _sync_folders_of(self, names: list[str]) -> None:
        for inner in sorted({inner for name in names for inner in ("", *subfolders(name))}, reverse=True):
            sync(self._folder / inner)


def _same_build(previous: Manifest | None, manifest: Manifest) -> bool:
    if previous is None or previous.commits[-1] != manifest.commits[-1]:
        return False
    settled = Manifest()
    settled.CopyFrom(previous)
    del settled.obsolete[:]
    return settled == manifest
