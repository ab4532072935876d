"""Publishing a build whose weights are in the data file."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from xxhash import xxh3_128_digest

from streampack.core.errors import is_resumable
from streampack.core.interrupts import uninterrupted
from streampack.pack.commit import Transaction, is_metadata, remove_files, rename_files
from streampack.pack.datafile import DataWriter
from streampack.pack.folder import sync, temporary_path, write_file
from streampack.pack.generated import GeneratedFile, Link, Streamed, Written
from streampack.pack.journal import Journal
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, link_checksum

# Writes each file under its temporary name, and gives their checksums.
Render = Callable[[Mapping[str, Streamed]], dict[str, bytes]]


class DataFileTransaction(Transaction):
    def __init__(
        self, owned: Ownership, data: DataWriter, journal: Journal, waiting: Collection[str] = ()
    ) -> None:
        """`waiting` are temporary files that a killed run has committed, and that are yet to be renamed."""
        super().__init__(owned, journal)
        self._waiting = waiting
        self._data = data
        self._data_name = ""
        self._files: list[GeneratedFile] = []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._data.close(keep=self._is_published or (is_resumable(kind) and bool(self._journal.files)))
        super().__exit__(kind)

    def plan(self, manifest: Manifest, files: Sequence[GeneratedFile], render: Render) -> None:
        """Compare with the folder, and complete the manifest with the list of files."""
        owned, self._data_name = self._owned, manifest.data_file
        if self._data.has_content:
            self.changes.written[manifest.data_file] = "new data file" if self._data.is_new else "appended"
        rendered, replaced = self._render_changed(files, render), []
        for file in files:
            found = owned.checksum(file.name)
            if isinstance(file.content, bytes):
                entry = manifest.files.add(name=file.name, checksum=xxh3_128_digest(file.content))
            elif isinstance(file.content, Link):
                entry = manifest.files.add(name=file.name, checksum=link_checksum(file.content.target))
            elif isinstance(file.content, Written):
                entry = manifest.files.add(
                    name=file.name, checksum=file.content.checksum, key=file.content.key
                )
            else:
                checksum = rendered.get(file.name, found)
                entry = manifest.files.add(name=file.name, checksum=checksum, key=file.content.key)
            if found != entry.checksum:
                self._note_written(file.name, is_as_recorded=owned.is_as_recorded(file.name))
                self._files.append(file)
                # Such a file has a fixed name, and no banner that shows it to be ours.
                if found and entry.key:
                    replaced.append(File(name=file.name, checksum=found))
        self._plan_removals(manifest)
        self._plan_manifest(manifest, replaced)

    def _render_changed(self, files: Sequence[GeneratedFile], render: Render) -> dict[str, bytes]:
        """This cannot wait for `stage`, since their checksums go into the manifest."""
        owned, changed, expected = self._owned, {}, {}
        for name, content, *_ in files:
            if isinstance(content, Streamed):
                before = owned.recorded.get(name)
                expected[name] = before.checksum if before and before.key == content.key else b""
                if expected[name] != owned.checksum(name):
                    changed[name] = content
        return {name: expected[name] for name in changed} if self._data.dry_run else render(changed)

    def stage(self) -> None:
        self._data.sync()
        for name, content, *_ in self._files:
            if isinstance(content, bytes):
                write_file(temporary_path(self._folder, name), [content])
            elif isinstance(content, Link):
                temporary_path(self._folder, name).symlink_to(content.target)
        self._stage_manifest()
        # Syncing after all the writes lets the file system share one journal commit.
        for file in (file for file in self._files if not isinstance(file.content, Link)):
            sync(temporary_path(self._folder, file.name))
        if self._irreplaceable():
            sync(self._folder)

    def _irreplaceable(self) -> list[str]:
        """The temporary files that a later run could not make again, once the old build is gone."""
        written = (file.name for file in self._files if isinstance(file.content, Written))
        return [temporary_path(self._folder, name).name for name in written]

    def _committed_temporaries(self) -> Iterable[str]:
        return [*self._waiting, *(self._irreplaceable() if self._is_published else ())]

    @uninterrupted()
    def commit(self) -> None:
        folder, files, removed = self._folder, self._files, self.changes.removed
        self._is_published = True
        if self._data.is_new:
            rename_files(folder, {self._data_name: self._data.path})
        self._commit_manifest()
        if not all(file.is_index for file in files):
            remove_files(
                folder, [file.name for file in files if file.misleads and file.name in self._owned.names]
            )
        for are_indexes in (False, True):
            names = (file.name for file in files if file.is_index == are_indexes)
            rename_files(folder, {name: temporary_path(folder, name) for name in names})
        remove_files(folder, filter(is_metadata, removed))
        remove_files(folder, removed)
        self._remove_empty_folders()
        self._files = []  # Their text can be large.
