"""A file as it was when we first saw it. Every read checks that it still is."""

import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.core.errors import SourceError, os_errors_as

# File times advance in ticks, and a second write within one tick leaves them unchanged.
TICK_NS = 20_000_000
# What a zarr array's folder holds: metadata, chunks, and the temporary files of chunks.
_ARRAY_PART = re.compile(r"zarr\.json|\.zarray|(c|\d+)(\..*)?")


class Stamp(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    device: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self | None:
        try:
            return cls.of(os.stat(path))
        except OSError:
            return None

    @classmethod
    def of_source(cls, path: str | os.PathLike[str]) -> Self | None:
        """A folder is a zarr array. Its stamp changes with that of any of its files."""
        try:
            status = os.stat(path)
            return cls.of_parts(array_parts(path)) if stat.S_ISDIR(status.st_mode) else cls.of(status)
        except OSError:
            return None

    @classmethod
    def of_parts(cls, parts: "dict[str, Stamp]") -> Self:
        from hashlib import blake2b

        digest = blake2b(repr(sorted(parts.items())).encode(), digest_size=16).digest()
        return cls(
            sum(part.size for part in parts.values()),
            max((part.mtime_ns for part in parts.values()), default=0),
            max((part.ctime_ns for part in parts.values()), default=0),
            int.from_bytes(digest),
            0,
        )

    @property
    def identity(self) -> tuple[int, int]:
        return self.device, self.inode


def array_parts(folder: str | os.PathLike[str]) -> dict[str, Stamp]:
    """The files of a zarr array, by key."""
    parts, pending, seen = {}, [""], set()
    while pending:
        prefix = pending.pop()
        with os.scandir(os.path.join(folder, prefix)) as entries:
            for entry in (entry for entry in entries if _ARRAY_PART.fullmatch(entry.name)):
                try:
                    status = entry.stat()
                except FileNotFoundError:
                    if entry.is_symlink():
                        raise OSError(errno.ENOENT, f"{prefix}{entry.name} is a broken link") from None
                    continue  # a writer has just renamed it
                if not stat.S_ISDIR(status.st_mode):
                    parts[prefix + entry.name] = Stamp.of(status)
                elif (identity := Stamp.of(status).identity) not in seen:
                    seen.add(identity)
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    raise OSError(errno.ELOOP, f"{prefix}{entry.name} links to a folder that it has already")
    return parts


# None for a file that is missing.
StampsByPath = dict[Path, Stamp | None]


class InputFile(NamedTuple):
    path: str
    stamp: Stamp

    @property
    def size(self) -> int:
        return self.stamp.size

    def changed(self) -> SourceError:
        return SourceError(f"{self.path}: changed while it was being read; try again once it is saved")

    @contextmanager
    def open(self) -> Iterator[int]:
        with os_errors_as(SourceError, f"cannot read {self.path}"):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                if Stamp.of(os.fstat(descriptor)) != self.stamp:
                    raise self.changed()
                yield descriptor
            finally:
                os.close(descriptor)

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        """Fill the buffer or fail. Offsets were checked against the size, so an early end is a change."""
        while len(buffer):
            count = os.preadv(descriptor, [buffer], offset)
            if not count:
                raise self.changed()
            buffer, offset = buffer[count:], offset + count

    def read_at(self, descriptor: int, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(descriptor, memoryview(buffer), offset)
        return bytes(buffer)

    def read(self, offset: int, size: int) -> bytes:
        with self.open() as descriptor:
            return self.read_at(descriptor, offset, size)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def refuse_lfs_pointer(self, descriptor: int) -> None:
        if self.size < 1024 and b"version https://git-lfs" in self.read_at(descriptor, 0, min(32, self.size)):
            raise SourceError(f"{self.path} is a Git LFS pointer, not the file itself; run 'git lfs pull'")


class ArrayFolder(InputFile):
    """Its stamp takes long to compare, so that is done once, before the commit."""

    @contextmanager
    def open(self) -> Iterator[int]:
        with os_errors_as(SourceError, f"cannot read {self.path}"):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)


class Stretch(io.RawIOBase):
    """Part of an open file, for the libraries that want a stream."""

    def __init__(self, file: InputFile, descriptor: int, offset: int, size: int) -> None:
        self._file, self._descriptor, self._offset = file, descriptor, offset
        self.size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        position += (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset points before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        self._file.read_into(self._descriptor, part, self._offset + self._position)
        self._position += len(part)
        return len(part)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position))

    def part(self, offset: int, size: int) -> "Stretch":
        return Stretch(self._file, self._descriptor, self._offset + offset, size)
