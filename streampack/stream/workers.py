"""Cutting jobs into units, running them on worker threads, and joining their digests."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from streampack.model.tensors import Tensor
from streampack.options import MIN_MEMORY, Options
from streampack.stream.fingerprints import CHUNK, start_fingerprint
from streampack.stream.reading import read_range
from streampack.stream.units import ChunkDigests, Job, Span, Unit, converter, run_unit

# Called with the source bytes done so far, and those known to be due.
Progress = Callable[[int, int], None]

_LARGEST_WINDOW = 16 << 20
# What a worker holds besides its window: a few copies of one chunk.
_SCRATCH = 4 << 20
_MOST_SPANS = 256


class Digests(NamedTuple):
    fingerprint: bytes  # of the source tensor
    checksum: bytes  # the fingerprint of the result


class Workers:
    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self._threads = max(1, min(options.jobs, options.max_memory // (2 * _SCRATCH)))
        self._window = min(_LARGEST_WINDOW, max(MIN_MEMORY, options.max_memory // self._threads - _SCRATCH))
        self._mapped = not options.no_mmap
        self._progress = progress or (lambda done, due: None)
        self._executor = ThreadPoolExecutor(self._threads, "streampack")
        self._bytes_due = 0
        self.bytes_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    def run(self, jobs: Sequence[Job], data_file: str | None = None) -> list[Digests]:
        """The digests of each job. When this returns or raises, no worker is still writing."""
        self._bytes_due += sum(job.tensor.source.nbytes for job in jobs)
        units = (Unit(spans, data_file, self._mapped) for spans in self._batches(jobs))
        results = []
        pending: deque[tuple[Unit, Future[list[ChunkDigests]]]] = deque()
        try:
            for span, digests in self._in_order(units, pending):
                tensor = span.job.tensor
                if span.start == 0:
                    source, output = start_fingerprint(tensor.source), start_fingerprint(tensor)
                source.update(digests.source)
                output.update(digests.output)
                if span.stop == tensor.count:
                    results.append(Digests(source.digest(), output.digest()))
        finally:
            for future in [future for _, future in pending if not future.cancel()]:
                future.exception()
        return results

    def _batches(self, jobs: Iterable[Job]) -> Iterator[list[Span]]:
        """Up to a window of source bytes each: part of a large tensor, or many small ones."""
        batch: list[Span] = []
        size = 0
        for job in jobs:
            nbytes, count = job.tensor.source.dtype.nbytes, job.tensor.count
            step = CHUNK * max(1, self._window // nbytes(CHUNK))
            for start in range(0, max(count, 1), step):
                stop = min(start + step, count)
                if batch and (size + nbytes(stop - start) > self._window or len(batch) == _MOST_SPANS):
                    yield batch
                    batch, size = [], 0
                batch.append(Span(job, start, stop))
                size += nbytes(stop - start)
        if batch:
            yield batch

    def _in_order(
        self, units: Iterator[Unit], pending: deque[tuple[Unit, Future[list[ChunkDigests]]]]
    ) -> Iterator[tuple[Span, ChunkDigests]]:
        while True:
            while len(pending) < 4 * self._threads and (unit := next(units, None)):
                pending.append((unit, self._executor.submit(run_unit, unit)))
            if not pending:
                return
            unit, future = pending[0]
            yield from zip(unit.spans, future.result(), strict=True)
            pending.popleft()
            for job, start, stop in unit.spans:
                self.bytes_read += job.tensor.source.dtype.nbytes(stop - start)
            self._progress(self.bytes_read, self._bytes_due)


def read_whole(name: str, tensor: Tensor) -> bytes:
    """The bytes of a tensor that has to stand inside a graph."""
    with tensor.source.file.open() as descriptor:
        content = read_range(tensor.source, descriptor, 0, tensor.count)
    convert = converter(name, tensor, tensor.count)
    return bytes(convert(memoryview(content))) if convert and content else content
