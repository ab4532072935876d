"""Cutting jobs into units, running them, and joining their digests."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from streampack.core.options import Options
from streampack.core.statistics import Figures
from streampack.core.tensors import Cast, Quantized, Scales, Tensor, View
from streampack.engine.executors import Executor, Task
from streampack.engine.fingerprints import CHUNK, elements_in, fingerprint_of
from streampack.engine.reading import chunks
from streampack.engine.scaling import Scaler, TooWideError
from streampack.engine.scratch import Scratch
from streampack.engine.spans import Access, ChunkDigests, Job, Outcome, Span
from streampack.engine.staging import Stager, cut
from streampack.engine.units import Destination, Unit, converter

# Called with the source bytes done so far, and those known to be due.
Progress = Callable[[int, int], None]

_MOST_SPANS = 256
_MOST_SCRATCH_FILES = 8


class Digests(NamedTuple):
    fingerprint: bytes  # of the source tensor; empty for scales that were resumed
    checksum: bytes  # the fingerprint of the result
    resumed: bool  # an earlier run had done all of the job
    figures: Figures | None  # if the job asked for them, and all of it was done now


class Workers:
    def __init__(
        self,
        options: Options,
        progress: Progress | None = None,
        scratch_folder: Path | None = None,
        executor: Executor | None = None,
    ) -> None:
        """Without a folder, scratch files go to the system's temporary one."""
        self._scratch_folder = scratch_folder
        self.executor = executor or Executor(options)
        self._window = self.executor.window
        self._mapped = not options.no_mmap
        self._progress = progress or (lambda done, due: None)
        self._bytes_due = 0
        self.bytes_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.close()

    def run(
        self,
        jobs: Sequence[Job],
        on_span: Callable[[Span, Outcome], None] = lambda span, outcome: None,
        destination: Destination | None = None,
        done: Sequence[ChunkDigests] = (),
    ) -> list[Digests]:
        """The digests of each job. When this returns or raises, no thread is still writing.

        `done` has, for each job, the digests of first chunks that need no doing.
        """
        done = done or [ChunkDigests(b"", b"")] * len(jobs)
        starts = [
            elements_in(part.source, job.tensor) if part.source else 0
            for job, part in zip(jobs, done, strict=True)
        ]
        self._bytes_due += sum(
            _size(job, start, job.count_due) for job, start in zip(jobs, starts, strict=True)
        )
        # What the first pass saw of the source of each Scales.
        scaled: dict[Tensor, bytes] = {}
        units = (
            Unit(spans, destination, self._mapped)
            for spans in self._batches(self._spans(jobs, starts, scaled))
        )
        results: list[Digests] = []
        with self.executor.writing(destination), closing(self._in_order(units)) as outcomes:
            for span, outcome in outcomes:
                tensor, index = span.job.tensor, len(results)
                if span.start == starts[index]:
                    source, output = map(bytearray, done[index])
                    figures = Figures() if span.job.measure and not span.start else None
                source += outcome.digests.source
                output += outcome.digests.output
                figures = figures and reduce(Figures.plus, outcome.figures, figures)
                if span.stop == span.job.count_due:
                    if isinstance(tensor, Scales):
                        fingerprint = scaled.get(tensor, b"")
                    else:
                        fingerprint = fingerprint_of(tensor.source, source)
                    checksum = fingerprint if tensor is tensor.source else fingerprint_of(tensor, output)
                    results.append(Digests(fingerprint, checksum, 0 < span.start == span.stop, figures))
                on_span(span, outcome)
        return results

    def find_too_wide(self, tensors: Mapping[str, Scales]) -> list[str]:
        """Only the first of int8's two passes."""
        jobs = [Job(name, scales) for name, scales in tensors.items()]
        scaler = Scaler(jobs, self._scratch_folder, self.run, self.executor)
        return [name for name, scales in tensors.items() if scaler.scales_for(scales).is_too_wide]

    def count_copied(self, done: int, due: int) -> None:
        """Show a target's copying as the continuation of the progress so far."""
        self._progress(self.bytes_read + done, self._bytes_due + due)

    def _spans(
        self, jobs: Sequence[Job], starts: Sequence[int], scaled: dict[Tensor, bytes]
    ) -> Iterator[Span]:
        due = [job for job, start in zip(jobs, starts, strict=True) if start < job.count_due]
        stager = Stager(due, self._window, self._scratch_folder, self._run_all)
        scaler = Scaler(due, self._scratch_folder, self.run, self.executor)
        for job, start in zip(jobs, starts, strict=True):
            tensor, count = job.tensor, job.count_due
            if start == count:
                yield Span(job, Access(tensor.source), start, start)  # which gives the job a result
            elif isinstance(tensor, Scales):
                scales, scaled[tensor], _ = scaler.scales_for(tensor)
                yield from cut(job, Access(scales), start, CHUNK)
            elif isinstance(tensor, Quantized):
                scales, _, is_too_wide = scaler.scales_for(tensor)
                if is_too_wide and job.offset is not None:  # otherwise it is only compared or measured
                    raise TooWideError(f"tensor {job.name!r} has a range that int8 cannot span")
                yield from (
                    span._replace(access=span.access._replace(scales=scales))
                    for span in stager.spans(job, start)
                )
            elif count <= CHUNK and tensor.source.layout is None:
                yield Span(job, Access(tensor.source), start, count)
            else:
                yield from stager.spans(job, start)

    def _batches(self, spans: Iterable[Span]) -> Iterator[list[Span]]:
        """Up to a window of source bytes each: part of a large tensor, or many small ones."""
        batch: list[Span] = []
        size, windows = 0, self.executor.WINDOWS_PER_UNIT
        for span in spans:
            view = span.access.view
            cost = max(view.dtype.nbytes(span.stop - span.start), span.access.floor)
            if isinstance(view.file, Scratch) and not isinstance(span.job.tensor, Scales):
                cost = max(cost, windows * self._window // _MOST_SCRATCH_FILES)
            if batch and (size + cost > windows * self._window or len(batch) == windows * _MOST_SPANS):
                yield batch
                batch, size = [], 0
            batch.append(span)
            size += cost
        if batch:
            yield batch

    def _run_all(self, tasks: Iterable[Callable[[], None]], floor: int) -> None:
        pending: deque[Future[None]] = deque()
        try:
            for task in tasks:
                if len(pending) == self.executor.local_width(floor):
                    pending.popleft().result()
                    self._progress(self.bytes_read, self._bytes_due)
                pending.append(self.executor.threads.submit(task))
            while pending:
                pending.popleft().result()
        finally:
            _abandon(pending)

    def _in_order(self, units: Iterator[Unit]) -> Generator[tuple[Span, Outcome], None, None]:
        pending: deque[tuple[Unit, Task]] = deque()
        try:
            for following in chain(units, [None]):
                floor = max(span.access.floor for span in following.spans) if following else 0
                while len(pending) >= (self.executor.width(floor) if following else 1):
                    unit, task = pending[0]
                    yield from zip(unit.spans, task.result(), strict=True)
                    pending.popleft()
                    if not unit.spans[0].job.is_sample:
                        self.bytes_read += sum(_size(job, start, stop) for job, _, start, stop in unit.spans)
                        self._progress(self.bytes_read, self._bytes_due)
                if following:
                    pending.append((following, self.executor.submit(following)))
        finally:
            _abandon(task for _, task in pending)


def _size(job: Job, start: int, stop: int) -> int:
    return (
        0 if job.is_sample or isinstance(job.tensor, Scales) else job.tensor.source.dtype.nbytes(stop - start)
    )


def _abandon(futures: Iterable[Future[Any] | Task]) -> None:
    for future in [future for future in futures if not future.cancel()]:
        future.exception()


def read_whole(name: str, tensor: View | Cast) -> bytes:
    """The bytes of a tensor that has to stand inside a graph."""
    convert = converter(Span(Job(name, tensor), Access(tensor.source), 0, tensor.count)) or (
        lambda chunk: chunk
    )
    with tensor.source.file.open() as descriptor:
        parts = chunks(tensor.source, descriptor, 0, tensor.count, mapped=False)
        return b"".join(bytes(convert(chunk)) for chunk in parts)
