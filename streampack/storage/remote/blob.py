"""A file on a server as a blob."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import NamedTuple

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.readings import note_read
from streampack.storage.remote.hosts import Host, TransientError, Version, stamp_of
from streampack.storage.remote.requests import Attempts, in_parallel, with_retries

_GAP = 4 << 10  # Over so many bytes, one request is cheaper than two.
# For reads that nobody announced. Each that goes on from the last takes twice as much.
_FIRST_READ, _READ_AFTER_A_JUMP, _MOST_READ = 32 << 10, 2 << 10, 8 << 20
_THREAD = threading.local()


class Block(NamedTuple):
    """Bytes that have been fetched."""

    file: "RemoteFile"
    offset: int
    content: memoryview


class RemoteFile(Blob):
    _host: Host
    _key: str
    version: Version

    @classmethod
    def of(cls, host: Host, key: str, version: Version) -> "RemoteFile":
        file = cls(f"{host.root}/{key}", stamp_of(version))
        file._host, file._key, file.version = host, key, version
        return file

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def request_size(self) -> int:
        return self._host.request_size

    def is_unchanged(self) -> bool:
        ask = partial(self._host.version, self._key, afresh=True)
        return self._host.IS_PINNED or with_retries(self.path, ask) == self.version

    @contextmanager
    def open(self) -> Iterator[int]:
        note_read()
        yield -1

    def map(self, descriptor: int, offset: int, size: int) -> memoryview | None:
        for file, first, content in (*getattr(_THREAD, "announced", ()), *_recent()):
            if file is self and first <= offset and offset + size <= first + len(content):
                return content[offset - first :][:size]
        return None

    def read_into(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise self.changed()
        if len(buffer) > _MOST_READ:
            self._fetch_all([Block(self, offset, buffer)])
        elif (found := self.map(descriptor, offset, len(buffer))) is not None:
            buffer[:] = found
        elif len(buffer):
            self._read_ahead(buffer, offset)

    def _read_ahead(self, buffer: memoryview, offset: int) -> None:
        """A header is read in many small steps, and so is a compressed tensor."""
        size = _READ_AFTER_A_JUMP if offset else _FIRST_READ
        for file, first, content in _recent():
            if file is self and first <= offset <= first + len(content):
                known = content[offset - first :]
                buffer[: len(known)] = known
                buffer, offset, size = (
                    buffer[len(known) :],
                    offset + len(known),
                    min(2 * len(content), _MOST_READ),
                )
                break
        block = Block(self, offset, memoryview(bytearray(min(max(size, len(buffer)), self.size - offset))))
        self._fetch_all([block])
        buffer[:] = block.content[: len(buffer)]
        _recent().appendleft(block)

    def read_runs(
        self, descriptor: int, offsets: Sequence[int], size: int, buffer: memoryview, pitch: int
    ) -> None:
        with self.prefetched(range(offset, offset + size) for offset in offsets):
            super().read_runs(descriptor, offsets, size, buffer, pitch)

    @contextmanager
    def prefetched(self, ranges: Iterable[range]) -> Iterator[None]:
        lacking = (part for part in ranges if self.map(-1, part.start, len(part)) is None)
        self._fetch_all(blocks := self.blocks_for(joined(lacking)))
        with announced([*getattr(_THREAD, "announced", ()), *blocks]):
            yield

    def blocks_for(self, ranges: Iterable[range]) -> list[Block]:
        """They are yet to be filled."""
        return [Block(self, part.start, memoryview(bytearray(len(part)))) for part in ranges]

    def _fetch_all(self, blocks: list[Block]) -> None:
        stop = threading.Event()
        try:
            in_parallel(partial(self.fetch, stop=stop), pieces(blocks))
        finally:
            stop.set()

    def fetch(self, block: Block, stop: threading.Event) -> None:
        """Fill it on this thread. After a dropped connection it goes on from the last byte that arrived."""
        if not self.version.validator and len(block.content) < self.size:
            raise SourceError(
                f"{self.path}: the server gives it no ETag and no date, so a change between two requests "
                "would go unnoticed; download the file, and name that"
            )
        attempts, rest, end = Attempts(self.path, stop), block.content, block.offset + len(block.content)
        while len(rest) and not stop.is_set():
            before, asked = len(rest), time.monotonic()
            try:
                with self._host.get(self._key, self.version, end - len(rest), end) as parts:
                    answered = time.monotonic()
                    for part in parts:
                        if len(part) > len(rest):
                            raise self.changed()
                        rest[: len(part)], rest = part, rest[len(part) :]
                if len(rest):
                    raise TransientError("the reply ended early")
                self._host.note_reply(before, answered - asked, time.monotonic() - answered)
            except TransientError as error:
                if len(rest) < before:
                    attempts.failures = 0  # It has made progress.
                attempts.failed(error)


def joined(ranges: Iterable[range]) -> list[range]:
    """In order, and with those joined that overlap or nearly touch."""
    found: list[range] = []
    for part in sorted(filter(None, ranges), key=lambda part: part.start):
        if found and part.start <= found[-1].stop + _GAP:
            found[-1] = range(found[-1].start, max(part.stop, found[-1].stop))
        else:
            found.append(part)
    return found


def pieces(blocks: Iterable[Block]) -> Iterator[Block]:
    """The same memory, cut into requests of about equal size."""
    for file, offset, content in blocks:
        step = ceil(len(content) / ceil(len(content) / file.request_size))
        yield from (
            Block(file, offset + start, content[start : start + step])
            for start in range(0, len(content), step)
        )


@contextmanager
def announced(blocks: Sequence[Block]) -> Iterator[None]:
    """Within the block, this thread's reads are served from these."""
    before, _THREAD.announced = getattr(_THREAD, "announced", ()), blocks
    try:
        yield
    finally:
        _THREAD.announced = before


def _recent() -> deque[Block]:
    if not hasattr(_THREAD, "recent"):
        _THREAD.recent = deque(maxlen=2)
    recent: deque[Block] = _THREAD.recent
    return recent
