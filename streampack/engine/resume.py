"""Running jobs so that a killed build can go on: skipping what the journal has, and adding to it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from operator import attrgetter
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from streampack.core.blobs import Blob, Stamp
from streampack.core.fingerprints import CHUNK, DIGEST_SIZE, elements_in, fingerprint_of, hashed_leaf
from streampack.core.option import is_url
from streampack.core.tensors import View
from streampack.engine.bundles import bundled, unbundled
from streampack.engine.output import Destination
from streampack.engine.spans import ChunkDigests, Digests, Job, Outcome, Span
from streampack.engine.workers import Workers, bytes_of
from streampack.pack.folder import sync
from streampack.pack.journal import Entry, Journal, Work
from streampack.storage.files import LocalFile

# Bytes between checkpoints. Each waits for the one before, so the workers never run far ahead of
# the disk. That also keeps Ctrl-C quick: nothing interrupts a sync.
CHECKPOINT_BYTES = 32 << 20
# Hashing alone is this many times faster, and has no disk to wait for.
_HASHING_FACTOR = 8
_FILE_OF = attrgetter("file")


class Checkpoints:
    """Runs jobs on the workers, and records in the journal how far each has come."""

    def __init__(
        self, workers: Workers, journal: Journal, is_trusted: Callable[[Blob], bool] = lambda _: True
    ) -> None:
        """`is_trusted` says whether any change to a source file would show in its stamp."""
        self.workers = workers
        self._journal = journal
        self._is_trusted = cache(is_trusted)
        self._absolute = cache(lambda path: path if is_url(path) else os.path.abspath(path))
        self._journalled: set[View] = set()
        self.bytes_resumed = 0

    def run(self, jobs: Iterable[Job], folder: Path | None = None) -> Iterator[Digests]:
        """Like Workers.run. With the folder that has the jobs' files, their results are written."""
        bundles = bundled(jobs)
        return unbundled(bundles, self._run_bundled(bundles, folder))

    def passing_fingerprint(self, leaf: View) -> bytes:
        """That of a remote leaf whose bytes this build, or the one that it resumes, has seen. Or empty."""
        if not leaf.file.is_remote:
            return b""
        work = self._journal.work.get(self._identity(Job("", leaf)))
        digests = self.workers.hashed_in_passing.get(leaf) or (
            work.source if work and work.source_trusted else b""
        )
        return fingerprint_of(leaf, digests) if elements_in(digests, leaf) == leaf.count else b""

    def _passing_entries(self) -> list[Entry]:
        new = {
            leaf: found
            for leaf, found in self.workers.hashed_in_passing.copy().items()
            if leaf not in self._journalled
        }
        self._journalled.update(new)
        return [self._entry(Job("", leaf), 0, ChunkDigests(found, found)) for leaf, found in new.items()]

    def _run_bundled(self, jobs: Sequence[Job], folder: Path | None) -> list[Digests]:
        done = self._finished_parts(jobs, folder)
        entries = [self._entry(job, 0, part) for job, part in zip(jobs, done, strict=True) if part.source]
        unsaved = 0
        saving: Future[None] | None = None

        def save(finished: list[Entry]) -> None:
            for name in {entry.file for entry in finished if entry.output}:
                if folder:
                    sync(folder / name)
            self._journal.append(finished)

        def record(span: Span, outcome: Outcome) -> None:
            nonlocal entries, unsaved, saving
            if span.start < span.stop:
                entries.append(self._entry(span.job, span.start // CHUNK * DIGEST_SIZE, outcome.digests))
                unsaved += span.job.tensor.dtype.nbytes(span.stop - span.start)
            if unsaved >= CHECKPOINT_BYTES * (1 if folder else _HASHING_FACTOR):
                if saving:
                    saving.result()
                saving, entries, unsaved = background.submit(save, entries + self._passing_entries()), [], 0

        destination = Destination(str(folder), str(self._journal.path), _ends(jobs)) if folder else None
        with ThreadPoolExecutor(1, "streampack-sync") as background:
            results = self.workers.run_bundled(jobs, record, destination, done)
        if saving:
            saving.result()
        return results

    def _entry(self, job: Job, position: int, digests: ChunkDigests) -> Entry:
        output = "" if job.offset is None else digests.output.hex()
        trusted = all(map(self._is_trusted, map(_FILE_OF, job.tensor.leaves)))
        return Entry(self._identity(job), position, digests.source.hex(), output, trusted, True, job.file)

    def _identity(self, job: Job) -> str:
        leaves = "".join([f"{self._absolute(leaf.file.path)!r} {leaf.place} " for leaf in job.tensor.leaves])
        places = job.members and (job.members.counts, job.members.sources, job.members.outputs)
        return xxh3_128_hexdigest(f"{leaves}{job.tensor.formula} {job.file!r} {job.offset} {places}".encode())

    def _finished_parts(self, jobs: Sequence[Job], folder: Path | None) -> list[ChunkDigests]:
        if not (known := self._journal.work):
            return [ChunkDigests(b"", b"")] * len(jobs)
        works = [known.get(self._identity(job)) or Work() for job in jobs]
        stamp_of = cache(lambda name: folder and Stamp.at(folder / name))
        # The index of a job, whether it is the source, and the part that should have these digests.
        doubts: list[tuple[int, bool, Job, bytearray]] = []
        for index, (job, work) in enumerate(zip(jobs, works, strict=True)):
            shape, members = (elements_in(work.source, job.tensor),), job.members
            if work.output:
                offset, stamp = job.offset or 0, stamp_of(job.file)
                if not stamp or any(part.stop > stamp.size for part in job.output_ranges(0, shape[0])):
                    works[index] = Work()
                    continue
                if not work.output_trusted:
                    written = View(
                        job.tensor.dtype,
                        shape,
                        LocalFile(os.path.join(folder or "", job.file), stamp),
                        offset,
                    )
                    stored = members and members._replace(sources=members.outputs, outputs=())
                    doubts.append((index, False, Job("", written, members=stored), work.output))
            # The journal has the digests of one leaf, so only a tensor without others can be checked.
            leaf = hashed_leaf(job.tensor) if len(job.tensor.leaves) == 1 else None
            if not work.source_trusted and work.output and leaf:
                read = members and members._replace(outputs=())
                doubts.append((index, True, Job("", leaf, limit=shape[0], members=read), work.source))
            elif not work.source_trusted:
                works[index] = Work()

        found = self.workers.run_bundled([part for _, _, part, _ in doubts])
        for (index, is_source, part, digests), result in zip(doubts, found, strict=True):
            if result.fingerprint != fingerprint_of(part.tensor, digests):
                if is_source:  # then the layout may differ too
                    raise part.tensor.leaves[0].file.changed()
                works[index] = Work()
        for job, work in zip(jobs, works, strict=True):
            self.bytes_resumed += bytes_of(job, 0, elements_in(work.source, job.tensor))
        return [ChunkDigests(bytes(work.source), bytes(work.output or work.source)) for work in works]


def _ends(jobs: Sequence[Job]) -> dict[str, int]:
    ends: dict[str, int] = {}
    for job in jobs:
        if job.offset is not None:
            ends[job.file] = max(ends.get(job.file, 0), job.output_end)
    return ends
