"""The blobs of the local file system."""

import errno
import mmap
import os
import re
import stat
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from streampack import native
from streampack.core.blobs import Blob, Stamp
from streampack.core.errors import SourceError, os_errors_as
from streampack.core.option import is_url
from streampack.core.readings import note_read
from streampack.storage.remote.urls import Url

# A chunk's file or subfolder is named by its coordinates, perhaps after a "c".
_CHUNK_NAME = re.compile(r"(c|\d+)(\..*)?")


class LocalFile(Blob):
    @contextmanager
    def open(self) -> Iterator[int]:
        note_read()
        with os_errors_as(SourceError, f"cannot read {self.path}"):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                if Stamp.of(os.fstat(descriptor)) != self.stamp:
                    raise self.changed()
                yield descriptor
            finally:
                os.close(descriptor)

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            # Offsets were checked against the size, so an early end is a change.
            if not (count := os.preadv(descriptor, [buffer], offset)):
                raise self.changed()
            buffer, offset = buffer[count:], offset + count

    def read_runs(
        self, descriptor: int, offsets: Sequence[int], size: int, buffer: memoryview, pitch: int
    ) -> None:
        done = 0
        if size and native.is_active():
            done = native.extension.read_runs(descriptor, array("q", offsets), size, buffer, pitch)
        super().read_runs(descriptor, offsets[done:], size, buffer[done * pitch :], pitch)

    def read_at(self, descriptor: int, offset: int, size: int) -> bytes:
        content = os.pread(descriptor, size, offset)
        return content if len(content) == size else super().read_at(descriptor, offset, size)

    def map(self, descriptor: int, offset: int, size: int) -> memoryview:
        """Map these bytes. They are unmapped when the last slice of the view is dropped."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        try:
            window = mmap.mmap(descriptor, lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
        except ValueError:  # The file no longer reaches that far.
            raise self.changed() from None
        return memoryview(window)[lead:]

    def is_unchanged(self) -> bool:
        return Stamp.at(self.path) == self.stamp


class HeldFile(LocalFile):
    """It is kept open, so that it can still be read after a trainer has deleted its checkpoint."""

    descriptor: int

    @contextmanager
    def open(self) -> Iterator[int]:
        note_read()
        with os_errors_as(SourceError, f"cannot read {self.path}"):
            if not self.is_unchanged():
                raise self.changed()
            yield self.descriptor

    def is_unchanged(self) -> bool:
        status = os.fstat(self.descriptor)
        if status.st_nlink and (found := Stamp.at(self.path)):
            return found == self.stamp == Stamp.of(status)
        # Deleting a file changes its ctime, and nothing else.
        is_intact = Stamp.of(status)._replace(ctime_ns=self.stamp.ctime_ns) == self.stamp
        return is_intact and not os.path.lexists(self.path)


class ChunkFolder(Blob):
    """An array with a file for each chunk. Its stamp is slow to take, so only the commit checks it."""

    @contextmanager
    def open(self) -> Iterator[int]:
        note_read()
        with os_errors_as(SourceError, f"cannot read {self.path}"):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def is_unchanged(self) -> bool:
        return current_stamp(self.path) == self.stamp


def refuse_lfs_pointer(file: Blob, descriptor: int) -> None:
    if file.size < 1024 and b"version https://git-lfs" in file.read_at(descriptor, 0, min(32, file.size)):
        raise SourceError(f"{file.path} is a Git LFS pointer, not the file itself; run 'git lfs pull'")


def current_stamp(path: str | os.PathLike[str]) -> Stamp | None:
    """The stamp of a file or of a folder of chunks, or None if it cannot be read."""
    if is_url(os.fspath(path)):
        return Url(path).stamp()
    try:
        status = os.stat(path)
        return joint_stamp(chunk_stamps(path)) if stat.S_ISDIR(status.st_mode) else Stamp.of(status)
    except OSError:
        return None


def joint_stamp(chunks: dict[str, Stamp]) -> Stamp:
    """One stamp for all the chunks, which changes when that of any chunk does."""
    from hashlib import blake2b

    digest = blake2b(repr(sorted(chunks.items())).encode(), digest_size=16).digest()
    return Stamp(
        sum(chunk.size for chunk in chunks.values()),
        max((chunk.mtime_ns for chunk in chunks.values()), default=0),
        max((chunk.ctime_ns for chunk in chunks.values()), default=0),
        int.from_bytes(digest),
        0,
    )


def chunk_stamps(folder: str | os.PathLike[str]) -> dict[str, Stamp]:
    """The stamp of each chunk file, by its path within the folder."""
    chunks, pending, seen = {}, [""], set()
    while pending:
        prefix = pending.pop()
        with os.scandir(os.path.join(folder, prefix)) as entries:
            for entry in (entry for entry in entries if _CHUNK_NAME.fullmatch(entry.name)):
                try:
                    status = entry.stat()
                except FileNotFoundError:
                    if entry.is_symlink():
                        raise OSError(errno.ENOENT, f"{prefix}{entry.name} is a broken link") from None
                    continue  # A writer has just renamed it.
                if not stat.S_ISDIR(status.st_mode):
                    chunks[prefix + entry.name] = Stamp.of(status)
                elif (identity := Stamp.of(status).identity) not in seen:
                    seen.add(identity)
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    raise OSError(errno.ELOOP, f"{prefix}{entry.name} links to a folder that it has already")
    return chunks
