"""A unit of work, and the loop that every weight byte goes through.

Units and their results are plain, picklable values, so any executor can run them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import NamedTuple

from xxhash import xxh3_128_digest

from streampack.errors import OutputError, os_errors_as
from streampack.model.tensors import Cast, Tensor, View
from streampack.pack.folder import start_writeback, write_at
from streampack.stream.fingerprints import CHUNK
from streampack.stream.reading import chunks


class Job(NamedTuple):
    name: str  # for messages
    tensor: Tensor
    offset: int | None = None  # in the data file; None only hashes
    first: int | None = None  # only this many elements
    is_sample: bool = False

    @property
    def count_due(self) -> int:
        return self.tensor.count if self.first is None else min(self.first, self.tensor.count)


class Access(NamedTuple):
    """How a job's source is read."""

    view: View  # the source, or its copy in a scratch file
    slab: tuple[int, ...] | None = None  # see decoding/gathering.py
    floor: int = 0  # the bytes that reading any part of it takes


class Span(NamedTuple):
    """Elements `start` to `stop` of a job. `start` is on a chunk boundary."""

    job: Job
    access: Access
    start: int
    stop: int


class Destination(NamedTuple):
    data_file: str
    journal: str
    # A target will copy the bytes, so they should stay in the page cache.
    keep_cached: bool = False


class Unit(NamedTuple):
    spans: list[Span]
    destination: Destination | None
    mapped: bool


class ChunkDigests(NamedTuple):
    source: bytes
    output: bytes


def run_unit(unit: Unit) -> list[ChunkDigests]:
    results = []
    with _writer(unit.destination) as write:
        for file, spans in groupby(unit.spans, key=lambda span: span.access.view.file):
            with file.open() as descriptor:
                results += [_run_span(span, descriptor, write, unit.mapped) for span in spans]
    return results


def _run_span(
    span: Span, source: int, write: Callable[[memoryview, int], None], mapped: bool
) -> ChunkDigests:
    name, tensor, offset, *_ = span.job
    convert = converter(name, tensor, min(CHUNK, span.stop - span.start))
    position = tensor.dtype.nbytes(span.start)
    source_digests, output_digests = [], []
    for chunk in chunks(
        span.access.view, source, span.start, span.stop, mapped=mapped, slab=span.access.slab
    ):
        source_digests.append(xxh3_128_digest(chunk))
        if convert:
            chunk = convert(chunk)
            output_digests.append(xxh3_128_digest(chunk))
        if offset is not None:
            write(chunk, offset + position)
        position += len(chunk)
    return ChunkDigests(b"".join(source_digests), b"".join(output_digests if convert else source_digests))


def converter(name: str, tensor: Tensor, chunk: int) -> Callable[[memoryview], memoryview] | None:
    if not isinstance(tensor, Cast):
        return None
    from streampack.model.casts import Caster

    return Caster(name, tensor, chunk)


@contextmanager
def _writer(destination: Destination | None) -> Iterator[Callable[[memoryview, int], None]]:
    if destination is None:
        yield lambda chunk, offset: None
        return
    action = f"cannot write the data file in {os.path.dirname(destination.data_file) or os.curdir}"
    with os_errors_as(OutputError, action):
        descriptor = os.open(destination.data_file, os.O_WRONLY)
    written: list[tuple[int, int]] = []

    def write(chunk: memoryview, offset: int) -> None:
        with suppress(OSError):
            os.utime(destination.journal)  # shows that this write is ours
        with os_errors_as(OutputError, action):
            write_at(descriptor, chunk, offset)
        written.append((offset, offset + len(chunk)))

    try:
        yield write
        if written:
            start_writeback(descriptor, written[0][0], written[-1][1], keep_cached=destination.keep_cached)
    finally:
        os.close(descriptor)
