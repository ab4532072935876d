"""Publishing a build, in the one order that leaves the old model or the new one after a kill."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from xxhash import xxh3_128, xxh3_128_digest

from streampack.errors import name_some
from streampack.interrupts import uninterrupted
from streampack.pack import manifest as manifests
from streampack.pack.datafile import DataWriter
from streampack.pack.folder import is_data_name, remove_temporaries, sync, temporary_path, write_file
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, checksum_of


class GeneratedFile(NamedTuple):
    name: str
    # Or, for a large shard whose name stands for its content, what streams it from the data file.
    content: bytes | Callable[[Path], Iterable[bytes]]
    # Index files refer to the others, so they are renamed last.
    is_index: bool


@dataclass
class Changes:
    # Each file to write, with the reason.
    written: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    restored: list[str] = field(default_factory=list)

    def notes(self, *, dry_run: bool) -> list[str]:
        verb = "would restore" if dry_run else "restored"
        return [f"{verb} {name_some(self.restored)}: missing, edited or out of date"] if self.restored else []


class Transaction:
    """Leaving the block before `commit` takes back what was written, unless the journal can resume it."""

    def __init__(self, owned: Ownership, data: DataWriter, journal: Journal) -> None:
        self._journal = journal
        self._owned = owned
        self._folder = owned.folder
        self._data = data
        self._data_name = ""
        self._files: list[GeneratedFile] = []
        self._manifest: bytes | None = None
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

    def plan(self, manifest: Manifest, files: Sequence[GeneratedFile]) -> Changes:
        """Compare with the folder, and complete the manifest with the list of files."""
        owned, changes = self._owned, self._changes
        self._data_name = manifest.data_file
        if self._data.has_content:
            changes.written[manifest.data_file] = "new data file" if self._data.is_new else "appended"
        recorded = {file.name: file.checksum for file in owned.previous.files} if owned.previous else {}
        for file in files:
            found = checksum_of(self._folder / file.name)
            if isinstance(file.content, bytes):
                checksum = xxh3_128_digest(file.content)
            elif found and found == recorded.get(file.name):
                checksum = found
            else:
                checksum = self._stream(file.name, file.content)
            manifest.files.add(name=file.name, checksum=checksum)
            if found == checksum:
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
        changes.removed = sorted(
            name
            for name in owned.names - kept
            if not (self._folder / name).is_dir() and not owned.was_replaced(name)
        )
        if changes.removed or not _same_build(owned.previous, manifest):
            owned.refuse_foreign(owned.manifest_name)
            manifest.obsolete.extend(self._obsolete(name, manifest) for name in changes.removed)
            self._manifest = manifests.encode(manifest)
            changes.written[owned.manifest_name] = "the build changed" if owned.previous else "new file"
        return changes

    def _stream(self, name: str, content: Callable[[Path], Iterable[bytes]]) -> bytes:
        """Write the temporary file now, since its checksum has to go into the manifest."""
        digest, path = xxh3_128(), temporary_path(self._folder, name)
        if not self._data.dry_run:
            write_file(path, b"")
            for piece in content(self._data.path):
                digest.update(piece)
                write_file(path, piece, append=True)
            sync(path)
        return digest.digest()

    def _obsolete(self, name: str, manifest: Manifest) -> File:
        is_data = is_data_name(name, manifests.options_of(manifest)["tag"])
        return File(name=name, checksum=None if is_data else checksum_of(self._folder / name))

    def stage(self) -> None:
        """Write every changed file under a temporary name. A full disk fails here at the latest."""
        self._data.sync()
        contents = {file.name: file.content for file in self._files if isinstance(file.content, bytes)}
        if self._manifest:
            contents[self._owned.manifest_name] = self._manifest
        for name, content in contents.items():
            write_file(temporary_path(self._folder, name), content)
        # Syncing after all the writes lets the file system share one journal commit.
        for name in contents:
            sync(temporary_path(self._folder, name))

    @uninterrupted()
    def commit(self) -> None:
        # Set first: if a manifest may have been seen, its bytes must stay.
        self._published = True
        if self._data.is_new:
            os.replace(self._data.path, self._folder / self._data_name)
            sync(self._folder)
        self._rename([self._owned.manifest_name] if self._manifest else [])
        self._rename([file.name for file in self._files if not file.is_index])
        self._rename([file.name for file in self._files if file.is_index])
        for name in self._changes.removed:
            (self._folder / name).unlink(missing_ok=True)
        if self._changes.removed:
            sync(self._folder)

    def _rename(self, names: list[str]) -> None:
        for name in names:
            os.replace(temporary_path(self._folder, name), self._folder / name)
        if names:
            sync(self._folder)


def _same_build(previous: Manifest | None, manifest: Manifest) -> bool:
    if previous is None:
        return False
    settled = Manifest()
    settled.CopyFrom(previous)
    del settled.obsolete[:]
    return settled == manifest
