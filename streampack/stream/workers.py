"""Cutting jobs into units, running them on worker threads, and joining their digests."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from streampack.model.tensors import Tensor
from streampack.options import MIN_MEMORY, Options
from streampack.stream.fingerprints import CHUNK, elements_in, start_fingerprint
from streampack.stream.reading import read_range
from streampack.stream.units import ChunkDigests, Destination, Job, Span, Unit, converter, run_unit

# Called with the source bytes done so far, and those known to be due.
Progress = Callable[[int, int], None]

_LARGEST_WINDOW = 16 << 20
# What a worker holds besides its window: a few copies of one chunk.
_SCRATCH = 4 << 20
_MOST_SPANS = 256


class Digests(NamedTuple):
    fingerprint: bytes  # of the source tensor
    checksum: bytes  # the fingerprint of the result
    resumed: bool  # an earlier run had done all of the job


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

    def run(
        self,
        jobs: Sequence[Job],
        destination: Destination | None = None,
        done: Sequence[ChunkDigests] = (),
        on_span: Callable[[Span, ChunkDigests], None] = lambda span, digests: None,
    ) -> list[Digests]:
        """The digests of each job. When this returns or raises, no worker is still writing.

        `done` has, for each job, the digests of first chunks that need no doing.
        """
        done = done or [ChunkDigests(b"", b"")] * len(jobs)
        starts = [elements_in(part.source, job.tensor) for job, part in zip(jobs, done, strict=True)]
        rests = [Span(job, start, job.tensor.count) for job, start in zip(jobs, starts, strict=True)]
        self._bytes_due += sum(job.tensor.source.dtype.nbytes(stop - start) for job, start, stop in rests)
        units = (Unit(spans, destination, self._mapped) for spans in self._batches(rests))
        results: list[Digests] = []
        pending: deque[tuple[Unit, Future[list[ChunkDigests]]]] = deque()
        try:
            for span, digests in self._in_order(units, pending):
                tensor, index = span.job.tensor, len(results)
                if span.start == starts[index]:
                    source, output = start_fingerprint(tensor.source), start_fingerprint(tensor)
                    source.update(done[index].source)
                    output.update(done[index].output)
                source.update(digests.source)
                output.update(digests.output)
                if span.stop == tensor.count:
                    results.append(Digests(source.digest(), output.digest(), 0 < span.start == span.stop))
                on_span(span, digests)
        finally:
            for future in [future for _, future in pending if not future.cancel()]:
                future.exception()
        return results

    def _batches(self, rests: Iterable[Span]) -> Iterator[list[Span]]:
        """Up to a window of source bytes each: part of a large tensor, or many small ones."""
        batch: list[Span] = []
        size = 0
        for job, first, count in rests:
            nbytes = job.tensor.source.dtype.nbytes
            step = CHUNK * max(1, self._window // nbytes(CHUNK))
            # A job with nothing to do gets an empty span, which gives it a result.
            for start in range(first, max(count, first + 1), step):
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
            while len(pending) < 2 * self._threads and (unit := next(units, None)):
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
