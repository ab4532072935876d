"""Writing a unit's results to the output folder, through the page cache."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from streampack.core.errors import OutputError, os_errors_as
from streampack.core.parsers import MAX_ALIGN
from streampack.pack.folder import start_writeback, write_at

# Takes the bytes, the name of a file in the output folder, and the offset there.
Write = Callable[[memoryview, str, int], None]

# Among scattered writes, a shorter stretch is left to share a disk write with its neighbours.
_SMALLEST_WRITEBACK = 256 << 10


class Destination(NamedTuple):
    folder: str
    journal: str
    # Where the planned writes end in each file.
    ends: Mapping[str, int] = {}

    def open(self, file: str, flags: int = 0) -> int:
        return os.open(os.path.join(self.folder, file), os.O_WRONLY | flags)

    def writing(self) -> AbstractContextManager[None]:
        """Goes around each change of a file."""
        with suppress(OSError):
            os.utime(self.journal)  # This shows a resumed build that the change was ours.
        return os_errors_as(OutputError, f"cannot write the weights in {self.folder}")


@contextmanager
def writer(destination: Destination | None, *, writes_back: bool = True) -> Iterator[Write]:
    if destination is None:
        yield lambda chunk, file, offset: None
        return
    output = _Output(destination, writes_back)
    try:
        yield output.write
    finally:
        output.close()


class _Output:
    """Keeps only the last file open, since a unit can reach hundreds."""

    def __init__(self, destination: Destination, writes_back: bool) -> None:
        self._destination, self._writes_back = destination, writes_back
        self._file, self._descriptor = "", -1
        # The stretches that were written in that file, with their padding.
        self._written: list[list[int]] = []

    def write(self, chunk: memoryview, file: str, offset: int) -> None:
        with self._destination.writing():
            if file != self._file:
                self.close()
                self._file, self._descriptor = file, self._destination.open(file)
            write_at(self._descriptor, chunk, offset)
        if self._written and 0 <= offset - self._written[-1][1] <= MAX_ALIGN:
            self._written[-1][1] = offset + len(chunk)
        else:
            self._written.append([offset, offset + len(chunk)])

    def close(self) -> None:
        if self._file:
            descriptor, written, self._file, self._written = self._descriptor, self._written, "", []
            try:
                for start, stop in written if self._writes_back else ():
                    if len(written) == 1 or stop - start >= _SMALLEST_WRITEBACK:
                        start_writeback(descriptor, start, stop)
            finally:
                os.close(descriptor)
