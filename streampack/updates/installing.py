"""Turning a folder into the build that a delta gives, through the transactions that a build uses."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from streampack.core.errors import DeltaError, name_some
from streampack.engine.rendering import render_files
from streampack.engine.workers import Workers
from streampack.pack.commit import Changes
from streampack.pack.container_commit import ContainerTransaction, finish_renames
from streampack.pack.containers import Container, extents_by_file, staged_path
from streampack.pack.datafile import DataWriter
from streampack.pack.datafile_commit import DataFileTransaction
from streampack.pack.folder import can_append, check_space, temporary_path
from streampack.pack.generated import GeneratedFile, Link, Streamed, Written
from streampack.pack.journal import Journal
from streampack.pack.manifest import has_data_file
from streampack.pack.manifest_pb2 import File, Manifest
from streampack.pack.ownership import Ownership, checksum_of
from streampack.updates.builds import Build, is_link, layout_of, refuse_forks, shares_data_file
from streampack.updates.decoding import Decoder
from streampack.updates.deltafile import Role

# Gives those of a manifest's generated files that this release can make from it and the data file.
Regenerate = Callable[[Manifest], Mapping[str, Streamed]]


def settle(build: Build, manifest_path: Path) -> None:
    """Finish the renames of a killed run. This comes before the folder's files are checked."""
    finish_renames(manifest_path)
    # A run that was killed before its commit may have staged an index that it does not change.
    for file in (file for file in build.manifest.files if file.is_index):
        staged = staged_path(build.folder, file)
        if staged.exists() and checksum_of(build.folder / file.name) == file.checksum:
            staged.unlink()


class Installer(NamedTuple):
    old: Build  # Its weights have been checked.
    new: Manifest
    roles: Sequence[Role]
    owned: Ownership
    workers: Workers
    regenerate: Regenerate
    # None if the folder has the new manifest already, and at most the steps after the commit are left.
    decoder: Decoder | None

    def run(self, identity: bytes) -> tuple[Changes, int]:
        """Gives what has changed, and how many bytes of weights were written."""
        old = self.old
        refuse_forks(old.manifest, self.new)
        journal = Journal(old.folder, ["apply", identity.hex()], dry_run=False)
        wrong = old.wrong_generated_files if has_data_file(old.manifest) else []
        # These files only lack their last rename.
        waiting = {
            file.name for file in wrong if checksum_of(temporary_path(old.folder, file.name)) == file.checksum
        }
        is_committed = self.decoder is None
        was_killed = waiting or journal.was_left_behind() or all(map(self._is_link, wrong))
        # Unless a run was killed after its commit, a file that differs is the user's work.
        if wrong and not (is_committed and was_killed):
            raise old.wrong_file(wrong[0])
        if not has_data_file(old.manifest):
            self.owned.checksums.update({file.name: file.checksum for file in old.manifest.files})
        with journal:
            if has_data_file(self.new):
                return self._into_data_file(journal, waiting)
            return self._into_containers(journal)

    def _is_link(self, file: File) -> bool:
        """A link is made again without a temporary file to go by."""
        path = self.old.folder / file.name
        return is_link(self.new, file) and (path.is_symlink() or not path.exists())

    def _into_containers(self, journal: Journal) -> tuple[Changes, int]:
        new, folder = self.new, self.old.folder
        before = {} if has_data_file(self.old.manifest) else _layouts(self.old.manifest)
        changed = {name for name, layout in _layouts(new).items() if before.get(name) != layout}
        numbers = [number for number, file in enumerate(new.files) if file.name in changed]
        planned = {file.name for file in new.files}
        one_of_each_tree = {name.partition("/")[0]: name for name in changed}
        for name in one_of_each_tree.values():
            self.owned.refuse_foreign_tree(name, planned)
        for name in sorted(changed):
            self.owned.refuse_foreign(name)
        with_weights = {extent.file for extent in new.extents if extent.length}
        indexes = [
            Container(file.name, [(folder / file.name).read_bytes()], is_index=True)
            for number, file in enumerate(new.files)
            if file.is_index and file.name not in changed and number not in with_weights
        ]
        with ContainerTransaction(self.owned, journal) as transaction:
            written = 0
            if self.decoder:
                check_space(folder, "the target's files need", sum(new.files[n].size for n in numbers))
                self.decoder.write_texts(numbers)
                paths = {number: temporary_path(folder, new.files[number].name) for number in numbers}
                written = self.decoder.write_tensors(
                    {n: paths[extent.file] for n, extent in enumerate(new.extents) if extent.file in paths}
                )
            transaction.plan(new, indexes, changed, ())
            transaction.stage()
            transaction.commit()
        return transaction.changes, written

    def _into_data_file(self, journal: Journal, waiting: set[str]) -> tuple[Changes, int]:
        new, owned, folder = self.new, self.owned, self.old.folder
        due = {
            number: file
            for number, file in enumerate(new.files)
            if not is_link(new, file) and file.name not in waiting and not self._is_in_place(file)
        }
        for name in (new.data_file, *(file.name for file in due.values())):
            owned.refuse_foreign(name)
        base = self.old.manifest if self._keeps_data_file(journal) else None
        data = DataWriter(folder, base, 1, journal)
        links = {file.name for file in new.files if is_link(new, file)}  # The transaction makes these again.
        spared = {temporary_path(folder, name).name for name in waiting - links}
        with DataFileTransaction(owned, data, journal, spared) as transaction:
            commits = new.commits[len(data.commits) :]
            # After a kill, this shows that the folder is unfinished, and whose bytes follow the last commit.
            journal.record_start(data.path.name, appends=bool(base and commits))
            data.replay(commits)
            written, decoded = 0, []
            if self.decoder:
                decoded = [n for n, file in due.items() if not self._is_left_out(n, file)]
                self.decoder.write_texts(decoded)
                numbers = range(len(base.extents) if base else 0, len(new.extents))
                written = self.decoder.write_tensors(dict.fromkeys(numbers, data.path))
            self._render([due[number] for number in sorted(due.keys() - set(decoded))], data.path)
            files = [
                GeneratedFile(
                    file.name,
                    Link(new.data_file) if is_link(new, file) else Written(file.checksum, file.key),
                    is_index=Role.INDEX in role,
                    misleads=Role.MISLEADS in role,
                )
                for file, role in zip(new.files, self.roles, strict=True)
            ]
            del new.files[:]  # The plan lists them again.
            transaction.plan(new, files, lambda streamed: {})
            transaction.stage()
            transaction.commit()
        return transaction.changes, written

    def _is_in_place(self, file: File) -> bool:
        # The delta holds each text that the old build lacks, even if someone has put a copy there.
        is_held = self.decoder is not None and file.checksum not in self.old.text_by_checksum
        return not is_held and self.owned.checksum(file.name) == file.checksum

    def _is_left_out(self, number: int, file: File) -> bool:
        return Role.RENDERED in self.roles[number] and file.checksum not in self.old.text_by_checksum

    def _keeps_data_file(self, journal: Journal) -> bool:
        """If not, the new file starts with a copy, and may take the old one's name before the commit."""
        old = self.old.manifest
        if not shares_data_file(old, self.new):
            return False
        path, end = self.old.folder / old.data_file, old.commits[-1].end
        # A reader may know other bytes after the last commit, unless an attempt at this delta left them.
        is_free = os.path.getsize(path) == end or journal.unfinished_start(path) == end
        return len(self.new.commits) <= len(old.commits) or (can_append(path) and is_free)

    def _render(self, files: Sequence[File], data_file: Path) -> None:
        if not files:
            return
        contents = self.regenerate(self.new)
        found = render_files(
            self.workers,
            data_file,
            {file.name: contents[file.name] for file in files if file.name in contents},
        )
        if wrong := [file.name for file in files if found.get(file.name) != file.checksum]:
            raise DeltaError(
                f"this release cannot render {name_some(wrong)} as the new build has it; "
                "use the release that made the delta"
            )


def _layouts(manifest: Manifest) -> dict[str, object]:
    """For each container, all that decides its bytes."""
    return {
        file.name: (file.size, file.checksum, list(map(layout_of, extents)))
        for file, extents in zip(manifest.files, extents_by_file(manifest), strict=True)
    }
