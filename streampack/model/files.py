"""A file as it was when we first saw it. Every read checks that it still is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from streampack.errors import SourceError, os_errors_as

# File times advance in ticks, and a second write within one tick leaves them unchanged.
TICK_NS = 20_000_000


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

    @property
    def identity(self) -> tuple[int, int]:
        return self.device, self.inode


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
