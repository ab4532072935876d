"""Blobs: the bytes that tensors are views of, as they were when the build first saw them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Self

from streampack.core.errors import SourceError

# File times advance in ticks, and a second write within one tick leaves them unchanged.
TICK_NS = 20_000_000


class Stamp(NamedTuple):
    """What shows, without reading a file, that it has not changed."""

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


class Blob(NamedTuple):
    """Bytes that can be read by offset. A subclass says where they are, with `open` and `read_into`."""

    path: str  # for messages
    stamp: Stamp

    def open(self) -> AbstractContextManager[int]:
        """Gives a descriptor, which only this blob's methods use. Fails if the bytes have changed."""
        raise NotImplementedError

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        """Fill the buffer or fail."""
        raise NotImplementedError

    def read_runs(
        self, descriptor: int, offsets: Sequence[int], size: int, buffer: memoryview, pitch: int
    ) -> None:
        """Read `size` bytes at each offset, to places that are `pitch` bytes apart."""
        for index, offset in enumerate(offsets):
            self.read_into(descriptor, buffer[index * pitch : index * pitch + size], offset)

    def prefetched(self, ranges: Iterable[range]) -> AbstractContextManager[None]:
        """Within the block, these ranges will be read. A blob whose reads are slow gets them together."""
        return nullcontext()

    def map(self, descriptor: int, offset: int, size: int) -> memoryview | None:
        """These bytes without a copy, if this kind of blob can do that."""
        return None

    @property
    def is_remote(self) -> bool:
        """Then each read takes a request, so the engine fetches ahead, and avoids reading twice."""
        return False

    def is_unchanged(self) -> bool:
        """Whether the bytes are still those that the stamp was taken of."""
        return True

    @property
    def size(self) -> int:
        return self.stamp.size

    def changed(self) -> SourceError:
        return SourceError(f"{self.path}: changed while it was being read; try again once it is saved")

    def read_at(self, descriptor: int, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(descriptor, memoryview(buffer), offset)
        return bytes(buffer)

    def read(self, offset: int, size: int) -> bytes:
        with self.open() as descriptor:
            return self.read_at(descriptor, offset, size)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))
