"""A file's text: its bytes outside any extent, end to end. For a generated file, that is all of it."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from streampack.core.errors import PackError, os_errors_as
from streampack.pack.folder import start_writeback, write_at
from streampack.pack.manifest_pb2 import Extent

_SMALLEST_WRITEBACK = 128 << 10


class Text:
    size: int

    def read(self, start: int, size: int) -> bytes:
        raise NotImplementedError

    def write(self, start: int, content: bytes) -> None:
        raise NotImplementedError


class HeldText(Text):
    """In memory, as for a manifest."""

    def __init__(self, content: bytes | bytearray) -> None:
        self.content, self.size = content, len(content)

    def read(self, start: int, size: int) -> bytes:
        return bytes(self.content[start : start + size])

    def write(self, start: int, content: bytes) -> None:
        assert isinstance(self.content, bytearray)
        self.content[start : start + len(content)] = content


class FileText(Text):
    def __init__(self, path: Path, file_size: int, extents: Sequence[Extent] = ()) -> None:
        self.path = path
        starts = [0, *(extent.offset + extent.length for extent in extents)]
        stops = [*(extent.offset for extent in extents), file_size]
        self._gaps = [
            (start, stop - start) for start, stop in zip(starts, stops, strict=True) if start < stop
        ]
        self._positions = [0, *accumulate(length for _, length in self._gaps)]
        self.size = self._positions[-1]

    def read(self, start: int, size: int) -> bytes:
        return b"".join(read_range(self.path, *place) for place in self._places(start, size))

    def write(self, start: int, content: bytes) -> None:
        rest = memoryview(content)
        for offset, length in self._places(start, len(content)):
            write_range(self.path, offset, rest[:length])
            rest = rest[length:]

    def _places(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        number, stop = bisect_right(self._positions, start) - 1, min(start + size, self.size)
        while start < stop:
            length = min(stop, self._positions[number + 1]) - start
            yield self._gaps[number][0] + start - self._positions[number], length
            start, number = start + length, number + 1


NO_TEXT = HeldText(b"")


def read_range(path: Path, offset: int, size: int) -> bytes:
    """No stamp is compared, since an append changes that. All that is made of these bytes is hashed."""
    if not size:
        return b""
    with os_errors_as(PackError, f"cannot read {path}"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    if len(content) < size:
        raise PackError(f"{path} was cut short while it was being read")
    return content


def write_range(path: Path, offset: int, content: bytes | memoryview) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        write_at(descriptor, memoryview(content), offset)
        if len(content) >= _SMALLEST_WRITEBACK:
            start_writeback(descriptor, offset, offset + len(content))
    finally:
        os.close(descriptor)
