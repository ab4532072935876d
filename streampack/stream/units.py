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
from streampack.model.tensors import Cast, Tensor
from streampack.pack.folder import write_at
from streampack.stream.fingerprints import CHUNK
from streampack.stream.reading import chunks


class Job(NamedTuple):
    name: str  # for messages
    tensor: Tensor
    offset: int | None = None  # in the data file; None only hashes


class Span(NamedTuple):
    """Elements `start` to `stop` of a job. `start` is on a chunk boundary."""

    job: Job
    start: int
    stop: int


class Destination(NamedTuple):
    data_file: str
    journal: str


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
        for file, spans in groupby(unit.spans, key=lambda span: span.job.tensor.source.file):
            with file.open() as descriptor:
                results += [_run_span(span, descriptor, write, unit.mapped) for span in spans]
    return results


def _run_span(
    span: Span, source: int, write: Callable[[memoryview, int], None], mapped: bool
) -> ChunkDigests:
    name, tensor, offset = span.job
    convert = converter(name, tensor, min(CHUNK, span.stop - span.start))
    position = tensor.dtype.nbytes(span.start)
    source_digests, output_digests = [], []
    for chunk in chunks(tensor.source, source, span.start, span.stop, mapped=mapped):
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
            _start_writeback(descriptor, written[0][0], written[-1][1])
    finally:
        os.close(descriptor)


def _start_writeback(descriptor: int, start: int, end: int) -> None:
    """Let the disk work while we convert, and keep the output from crowding out the page cache."""
    if hasattr(os, "posix_fadvise"):
        # The advice starts writing dirty pages and drops clean ones, so it reaches back over both kinds.
        behind = max(0, start - 8 * (end - start))
        os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(descriptor, behind, end - start, os.POSIX_FADV_DONTNEED)
