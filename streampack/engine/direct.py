"""Writing long stretches past the page cache, on threads of their own, while the workers go on.

Copying to the page cache and writing it back takes more processor time than hashing and converting together.
"""

import errno
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import LifoQueue
from threading import Lock

from streampack import native
from streampack.core.errors import OutputError
from streampack.core.system import ask_for_huge_pages, direct_flag
from streampack.engine.output import Destination, Write, writer
from streampack.pack.folder import write_at

BUFFER = 2 << 20  # This is one huge page, which the disk takes in one request.
IN_FLIGHT = 3  # These buffers come on top of the one that each worker fills.
_PAGE = mmap.PAGESIZE
# A shorter stretch goes through the page cache, where it can share a request with its neighbours.
_SHORTEST = 256 << 10
# Direct writes only run side by side if their blocks exist already. A killed build leaves these behind.
_ALLOCATED_AT_ONCE = 256 << 20


def is_worthwhile(destination: Destination) -> bool:
    return (
        max(destination.ends.values(), default=0) >= BUFFER
        and direct_flag() != 0
        and native.is_active()
        and native.extension.suits_direct_writes(os.fsencode(destination.folder))
    )


class DirectWrites:
    """The buffers and the threads that all workers share."""

    def __init__(self, destination: Destination, workers: int) -> None:
        self.destination = destination
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "streampack-write")
        # Each worker fills at most one buffer, so the others always come back. None stands for a new one.
        self._free: LifoQueue[memoryview | None] = LifoQueue()
        for _ in range(workers + IN_FLIGHT):
            self._free.put(None)
        self._allocated: set[tuple[str, int]] = set()
        self._allocating = Lock()

    def close(self) -> None:
        self._threads.shutdown()

    @contextmanager
    def writer(self, started: list[Future[None]]) -> Iterator[Write]:
        """For one unit. Its results are only in the file once all of `started` have ended."""
        with writer(self.destination) as cached:
            collector = _Collector(self, cached, started)
            try:
                yield collector.write
                collector.flush()
            finally:
                collector.release()

    def take(self) -> memoryview:
        return self._free.get() or _new_buffer()

    def give_back(self, buffer: memoryview) -> None:
        self._free.put(buffer)

    def start(self, buffer: memoryview, content: memoryview, file: str, offset: int) -> Future[None]:
        """`content` is a part of `buffer`, which is given back afterwards."""
        started = self._threads.submit(self._write, content, file, offset)
        started.add_done_callback(lambda _: self.give_back(buffer))
        return started

    def _write(self, content: memoryview, file: str, offset: int) -> None:
        first, last = -offset % _PAGE, len(content) - (offset + len(content)) % _PAGE
        self._allocate(file, offset, offset + len(content))
        try:
            with self._opened(file, direct_flag()) as descriptor:
                write_at(descriptor, content[first:last], offset + first)
        except OutputError as error:
            if getattr(error.__cause__, "errno", None) != errno.EINVAL:
                raise
            first = last = 0  # The device wants another alignment.
        # The pages at both ends are shared with other writes, so they go through the cache.
        if first or last < len(content):
            with self._opened(file) as descriptor:
                write_at(descriptor, content[:first], offset)
                write_at(descriptor, content[last:], offset + last)

    @contextmanager
    def _opened(self, file: str, flags: int = 0) -> Iterator[int]:
        with self.destination.writing():
            descriptor = self.destination.open(file, flags)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def _allocate(self, file: str, start: int, stop: int) -> None:
        with self._allocating:
            for first in range(start - start % _ALLOCATED_AT_ONCE, stop, _ALLOCATED_AT_ONCE):
                if (file, first) not in self._allocated:
                    self._allocated.add((file, first))
                    last = min(first + _ALLOCATED_AT_ONCE, self.destination.ends[file])
                    with self._opened(file) as descriptor:
                        native.extension.preallocate(descriptor, first, last)


class _Collector:
    """Joins a unit's consecutive writes in a buffer, whose pages line up with those of the file."""

    def __init__(self, shared: DirectWrites, cached: Write, started: list[Future[None]]) -> None:
        self._shared, self._cached, self._started = shared, cached, started
        self._buffer: memoryview | None = None
        # The buffer holds these bytes of this file.
        self._file, self._start, self._stop = "", 0, 0

    def write(self, chunk: memoryview, file: str, offset: int) -> None:
        if (file, offset) != (self._file, self._stop):
            self.flush()
            self._file, self._start, self._stop = file, offset, offset
        while chunk:
            buffer = self._buffer = self._buffer or self._shared.take()
            position = self._start % _PAGE + self._stop - self._start
            count = min(len(chunk), BUFFER - position)
            native.extension.copy_past_cache(chunk[:count], buffer[position : position + count])
            chunk, self._stop = chunk[count:], self._stop + count
            if position + count == BUFFER:
                self.flush()

    def flush(self) -> None:
        buffer, offset, size = self._buffer, self._start, self._stop - self._start
        if buffer and size:
            content, self._start = buffer[offset % _PAGE :][:size], self._stop
            if size < _SHORTEST:
                self._cached(content, self._file, offset)
            else:
                self._started.append(self._shared.start(buffer, content, self._file, offset))
                self._buffer = None

    def release(self) -> None:
        if self._buffer:
            self._shared.give_back(self._buffer)


def _new_buffer() -> memoryview:
    memory = mmap.mmap(-1, BUFFER, mmap.MAP_PRIVATE)
    ask_for_huge_pages(memory)
    return memoryview(memory)
