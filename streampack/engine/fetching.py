"""Fetching what a unit will read from servers, before a worker takes the unit.

A leaf that is read by ranges is also hashed as its bytes pass, which saves fetching it twice.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

from xxhash import xxh3_128_digest

from streampack.core.fingerprints import CHUNK, hashed_leaf
from streampack.core.recipes import Recipe
from streampack.core.tensors import Tensor, View
from streampack.engine.evaluation import READ_AHEAD
from streampack.engine.spans import Span
from streampack.storage.remote import requests
from streampack.storage.remote.blob import Block, RemoteFile, announced, joined, pieces

_STOP_CHECK = 0.05  # seconds


class _Need(NamedTuple):
    view: View
    part: range  # of the file
    is_hashed: bool  # by the job itself


class Fetcher:
    """For one run of jobs."""

    def __init__(self, room: int, hashed: dict[View, bytes]) -> None:
        """`hashed` gets the digests of the chunks of each leaf that has passed whole."""
        self.stop = threading.Event()
        self._room, self._used, self._freed = room, 0, threading.Condition()
        self._hashed, self._hashers, self._hashing = hashed, dict[View, _Hasher](), threading.Lock()

    def start(self, spans: Sequence[Span]) -> "Fetch":
        """It waits until earlier units have made room."""
        needs = [need for span in spans for need in _needs(span) if need.view.file.is_remote]
        by_file: dict[RemoteFile, list[range]] = {}
        for need in needs:
            by_file.setdefault(cast(RemoteFile, need.view.file), []).append(need.part)
        ranges = {file: joined(parts) for file, parts in by_file.items()}
        size = sum(len(part) for parts in ranges.values() for part in parts)
        with self._freed:
            self._freed.wait_for(lambda: not self._used or self._used + size <= self._room)
            self._used += size
        blocks = [block for file, parts in ranges.items() for block in file.blocks_for(parts)]
        return Fetch(self, blocks, [need for need in needs if not need.is_hashed], size)

    def release(self, size: int) -> None:
        with self._freed:
            self._used -= size
            self._freed.notify()

    def hash(self, view: View, offset: int, content: memoryview) -> None:
        with self._hashing:
            if view not in self._hashed:
                hasher = self._hashers.get(view) or self._hashers.setdefault(view, _Hasher(view))
                if digests := hasher.add(offset, content):
                    self._hashed[view] = digests
                    del self._hashers[view]


class Fetch:
    def __init__(self, fetcher: Fetcher, blocks: list[Block], to_hash: list[_Need], size: int) -> None:
        self._fetcher, self._blocks, self._to_hash, self._size = fetcher, blocks, to_hash, size
        self._requests = [
            requests.start(partial(piece.file.fetch, piece, fetcher.stop)) for piece in pieces(blocks)
        ]

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """On a worker: within the block, the unit's reads make no request."""
        try:
            self._wait()
            with announced(self._blocks):
                for view, part, _ in self._to_hash:
                    if content := view.file.map(-1, part.start, len(part)):
                        self._fetcher.hash(view, part.start - view.offset, content)
                yield
        finally:
            self._blocks = []
            self._fetcher.release(self._size)

    def _wait(self) -> None:
        while True:
            done, pending = wait(self._requests, _STOP_CHECK, FIRST_EXCEPTION)
            # A request that is stopped ends without its bytes.
            if self._fetcher.stop.is_set():
                raise CancelledError
            for request in done:
                request.result()
            if not pending:
                return


def _needs(span: Span) -> Iterator[_Need]:
    job, access, start, stop = span
    if start == stop:
        return
    if job.members:
        view = job.tensor.leaves[0]
        for offset, count in zip(job.members.sources, job.members.counts, strict=True):
            yield _Need(view, range(offset, offset + view.dtype.nbytes(count)), True)
        return
    if (streamed := access.view) and streamed.layout is None:
        is_hashed = job.is_sample or hashed_leaf(job.tensor) is not None
        yield _Need(streamed, _bytes_of(streamed, start, stop, 0), is_hashed)
    yield from _by_range(job.tensor, start, stop, is_streamed=True)


def _by_range(tensor: Tensor, start: int, stop: int, *, is_streamed: bool) -> Iterator[_Need]:
    if isinstance(tensor, Recipe):
        inputs = tensor.inputs
        for index, first, end in tensor.needs(start, stop):
            is_in_step = is_streamed and index == 0 and tensor.STREAMS_FIRST_INPUT
            yield from _by_range(inputs[index], first, end, is_streamed=is_in_step)
    elif isinstance(tensor, View) and tensor.layout is None and not is_streamed:
        yield _Need(tensor, _bytes_of(tensor, start, stop, READ_AHEAD), False)


def _bytes_of(view: View, start: int, stop: int, more: int) -> range:
    return range(
        view.offset + view.dtype.nbytes(start), view.offset + min(view.dtype.nbytes(stop) + more, view.nbytes)
    )


class _Hasher:
    """Takes a leaf's bytes in any order. It only keeps those of chunks that are still incomplete."""

    def __init__(self, view: View) -> None:
        self._size, self._step = view.nbytes, view.dtype.nbytes(CHUNK)
        self._digests: dict[int, bytes] = {}
        self._incomplete: dict[int, dict[int, bytes]] = {}

    def add(self, offset: int, content: memoryview) -> bytes | None:
        """Returns the digests of all chunks, once they are known."""
        for first in range(offset - offset % self._step, offset + len(content), self._step):
            if first in self._digests:
                continue
            length, start = min(self._step, self._size - first), max(first, offset)
            part = content[start - offset : first + length - offset]
            if chunk := part if len(part) == length else self._completed(first, start - first, part, length):
                self._digests[first] = xxh3_128_digest(chunk)
                self._incomplete.pop(first, None)
        if len(self._digests) * self._step < self._size:
            return None
        return b"".join(digest for _, digest in sorted(self._digests.items()))

    def _completed(self, chunk: int, start: int, part: memoryview, length: int) -> bytearray | None:
        parts = self._incomplete.setdefault(chunk, {})
        if len(part) > len(parts.get(start, b"")):
            parts[start] = bytes(part)
        reached = 0
        for first in sorted(parts):
            if first > reached:
                return None
            reached = max(reached, first + len(parts[first]))
        if reached < length:
            return None
        whole = bytearray(length)
        for first, content in parts.items():
            whole[first : first + len(content)] = content
        return whole
