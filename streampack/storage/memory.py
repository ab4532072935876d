"""The memory of this process's arrays as a blob."""

import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from streampack.core.blobs import Blob, Stamp


class MemoryBlob(Blob):
    """It offers no mapping. A chunk is copied, so that what is hashed is what is converted."""

    _offsets: list[int]
    _regions: list[memoryview]

    @classmethod
    def empty(cls, path: str) -> "MemoryBlob":
        now = time.time_ns()
        blob = cls(path, Stamp(0, now, now, 0, 0))
        blob._offsets, blob._regions = [], []
        return blob

    @property
    def size(self) -> int:
        return self._offsets[-1] + len(self._regions[-1]) if self._regions else 0

    def add(self, region: memoryview) -> int:
        """Returns its offset. The gap before it keeps any read from running on into the next region."""
        self._offsets.append(self.size + 1)
        self._regions.append(region)
        return self._offsets[-1]

    @contextmanager
    def open(self) -> Iterator[int]:
        yield -1

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        if len(buffer):
            index = bisect_right(self._offsets, offset) - 1
            buffer[:] = self._regions[index][offset - self._offsets[index] :][: len(buffer)]
