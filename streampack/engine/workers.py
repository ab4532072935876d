"""Cutting jobs into units, running them, and joining their digests."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from streampack.core.fingerprints import CHUNK, elements_in, fingerprint_of, hashed_leaf
from streampack.core.options import Options
from streampack.core.readings import note_read
from streampack.core.recipes import Reduction
from streampack.core.statistics import ValueStatistics
from streampack.core.tensors import Tensor, View
from streampack.engine.bundles import bundled, unbundled
from streampack.engine.evaluation import needed_whole
from streampack.engine.executors import Executor, Task, abandon
from streampack.engine.output import Destination
from streampack.engine.reducing import Reducer, UnfitValuesError
from streampack.engine.scratch import Scratch
from streampack.engine.spans import Access, ChunkDigests, Digests, Job, Outcome, Span
from streampack.engine.staging import Stager, cut
from streampack.engine.units import Unit

if TYPE_CHECKING:
    from streampack.engine.fetching import Fetcher

# Called with the source bytes done so far, and those known to be due.
Progress = Callable[[int, int], None]

_MOST_SPANS = 256
_MOST_SCRATCH_FILES = 8


class Workers:
    def __init__(
        self,
        options: Options,
        progress: Progress | None = None,
        scratch_folder: Path | None = None,
        executor: Executor | None = None,
    ) -> None:
        """Without a folder, scratch files go to the system's temporary one."""
        note_read()  # Other threads do not see the caller's record.
        self._scratch_folder = scratch_folder
        self.executor = executor or Executor(options)
        self._window = self.executor.window
        self._mapped = not options.no_mmap
        self._progress = progress or (lambda done, due: None)
        self._bytes_due = 0
        self.bytes_read = 0
        # The digests of the chunks of remote leaves that were hashed as other jobs read them.
        self.hashed_in_passing: dict[View, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.close()

    def run(
        self, jobs: Iterable[Job], on_span: Callable[[Span, Outcome], None] = lambda span, outcome: None
    ) -> list[Digests]:
        """The digests of each job. Nothing is written."""
        bundles = bundled(jobs)
        return list(unbundled(bundles, self.run_bundled(bundles, on_span)))

    def run_bundled(
        self,
        jobs: Sequence[Job],
        on_span: Callable[[Span, Outcome], None] = lambda span, outcome: None,
        destination: Destination | None = None,
        done: Sequence[ChunkDigests] = (),
    ) -> list[Digests]:
        """For jobs whose small ones are bundled. When this returns or raises, no thread is still writing.

        `done` has, for each job, the digests of first chunks that need no doing.
        """
        done = done or [ChunkDigests(b"", b"")] * len(jobs)
        starts = [
            elements_in(part.source, job.tensor) if part.source else 0
            for job, part in zip(jobs, done, strict=True)
        ]
        stops = [job.count_due for job in jobs]
        self._bytes_due += sum(map(bytes_of, jobs, starts, stops))
        # For each job that is a reduction, the fingerprint that its pass found for its source.
        reduced: dict[Tensor, bytes] = {}
        units = (
            Unit(spans, destination, self._mapped)
            for spans in self._batches(self._spans(jobs, starts, stops, reduced))
        )
        results: list[Digests] = []
        with (
            self.executor.writing(destination),
            closing(self._in_order(units, self._fetcher(jobs))) as outcomes,
        ):
            for span, outcome in outcomes:
                tensor, index = span.job.tensor, len(results)
                if span.start == starts[index]:
                    source, output = map(bytearray, done[index])
                    statistics = ValueStatistics() if span.job.measure and not span.start else None
                source += outcome.digests.source
                output += outcome.digests.output
                statistics = statistics and reduce(ValueStatistics.plus, outcome.statistics, statistics)
                if span.stop == stops[index]:
                    checksum = fingerprint_of(tensor, output)
                    if (leaf := hashed_leaf(tensor)) is None:
                        fingerprint = reduced.get(tensor, b"") if reduced else b""
                    else:
                        fingerprint = checksum if leaf is tensor else fingerprint_of(leaf, source)
                    members = ChunkDigests(bytes(source), bytes(output)) if span.job.members else None
                    is_resumed = 0 < span.start == span.stop
                    results.append(Digests(fingerprint, checksum, is_resumed, statistics, members))
                on_span(span, outcome)
        return results

    def _fetcher(self, jobs: Sequence[Job]) -> "Fetcher | None":
        if not any(leaf.file.is_remote for job in jobs for leaf in job.tensor.leaves):
            return None
        from streampack.engine.fetching import Fetcher

        return Fetcher(self.executor.room, self.hashed_in_passing)

    def objections(self, reductions: Mapping[str, Reduction]) -> list[str]:
        """The names of those whose sources are unfit for the recipes that would use them."""
        due = [(name, [reduction]) for name, reduction in reductions.items()]
        reducer = Reducer(due, self._scratch_folder, self.run, self.executor)
        return [name for name, asked in due if reducer.results(asked)[asked[0]].objection]

    def show_rendered(self, done: int, due: int) -> None:
        """Show a target's rendering as the continuation of the progress so far."""
        self._progress(self.bytes_read + done, self._bytes_due + due)

    def _spans(
        self, jobs: Sequence[Job], starts: Sequence[int], stops: Sequence[int], reduced: dict[Tensor, bytes]
    ) -> Iterator[Span]:
        """In the order of the jobs. It also fills `reduced`, which `run` describes.

        Before a span that needs an input whole, the Reducer computes that input with a nested call of `run`.
        """
        due = [job for job, start, stop in zip(jobs, starts, stops, strict=True) if start < stop]
        stager = Stager(due, self.executor, self._scratch_folder, self._run_all)
        wholes = [needed_whole(job.tensor) or () for job in due]
        names = (job.name for job in due)
        reducer = Reducer(zip(names, wholes, strict=True), self._scratch_folder, self.run, self.executor)
        following = iter(wholes)
        for job, start, count in zip(jobs, starts, stops, strict=True):
            tensor, view = job.tensor, job.tensor.streamed
            if start == count:
                # `run` gives a job its result when its last span ends, so a finished job needs an empty one.
                yield Span(job, Access(None), start, start)
            elif not (reductions := next(following)):
                if count <= CHUNK and view and view.layout is None:
                    yield Span(job, Access(view), start, count)
                else:
                    yield from stager.spans(job, start)
            elif isinstance(tensor, Reduction):
                result, reduced[tensor], _ = reducer.results(reductions)[tensor]
                yield from cut(job, Access(result), start, CHUNK)
            else:
                found = reducer.results(reductions)
                objections = [result.objection for result in found.values() if result.objection]
                # A job without an offset only compares or measures what an earlier build stored.
                if objections and job.offset is not None:
                    raise UnfitValuesError(f"tensor {job.name!r} {objections[0]}")
                ready = {reduction: result.view for reduction, result in found.items()}
                for span in stager.spans(job, start):
                    yield span._replace(access=span.access._replace(ready=ready))

    def _batches(self, spans: Iterable[Span]) -> Iterator[list[Span]]:
        """Up to a window of source bytes each: part of a large tensor, or many small ones."""
        batch: list[Span] = []
        size, windows = 0, self.executor.WINDOWS_PER_UNIT
        for span in spans:
            view = span.access.view
            cost = (view or span.job.tensor.source).dtype.nbytes(span.stop - span.start)
            cost = max(cost, span.access.least_memory)
            # Each staged span keeps a scratch file open, whereas many reductions share one.
            if view and isinstance(view.file, Scratch) and not isinstance(span.job.tensor, Reduction):
                cost = max(cost, windows * self._window // _MOST_SCRATCH_FILES)
            is_full = size + cost > windows * self._window or len(batch) == windows * _MOST_SPANS
            # A remote worker's unit must be one range of one file: see cluster/leases.py.
            if batch and (is_full or (self.executor.IS_REMOTE and batch[-1].job.file != span.job.file)):
                yield batch
                batch, size = [], 0
            batch.append(span)
            size += cost
        if batch:
            yield batch

    def _run_all(self, tasks: Iterable[Callable[[], None]], least_memory: int) -> None:
        with closing(self.executor.in_order(tasks, least_memory)) as finished:
            for _ in finished:
                self._progress(self.bytes_read, self._bytes_due)

    def _in_order(
        self, units: Iterator[Unit], fetcher: "Fetcher | None"
    ) -> Generator[tuple[Span, Outcome], None, None]:
        pending: deque[tuple[Unit, Task]] = deque()
        try:
            for following in chain(units, [None]):
                least_memory = max(span.access.least_memory for span in following.spans) if following else 0
                while len(pending) >= (self.executor.width(least_memory) if following else 1):
                    unit, task = pending[0]
                    yield from zip(unit.spans, task.result(), strict=True)
                    pending.popleft()
                    if not unit.spans[0].job.is_sample:
                        self.bytes_read += sum(
                            bytes_of(job, start, stop) for job, _, start, stop in unit.spans
                        )
                        self._progress(self.bytes_read, self._bytes_due)
                if following:
                    fetch = fetcher.start(following.spans) if fetcher else None
                    pending.append((following, self.executor.submit(following._replace(fetch=fetch))))
        finally:
            if fetcher:
                fetcher.stop.set()
            abandon(task for _, task in pending)


def bytes_of(job: Job, start: int, stop: int) -> int:
    """What these elements add to the progress. A reduction's source counts in the pass that reads it."""
    if job.is_sample or isinstance(job.tensor, Reduction):
        return 0
    return (job.tensor.streamed or job.tensor).dtype.nbytes(stop - start)
