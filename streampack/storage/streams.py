"""A blob as a file object."""

import errno
import io
import os
from typing import Any

from streampack.core.blobs import Blob


class BlobStream(io.RawIOBase):
    """Part of an open blob, for the libraries that want a stream."""

    def __init__(self, file: Blob, descriptor: int, offset: int, size: int) -> None:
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

    def part(self, offset: int, size: int) -> "BlobStream":
        return BlobStream(self._file, self._descriptor, self._offset + offset, size)
