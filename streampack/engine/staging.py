"""Choosing how a tensor is read, and first copying it to a scratch file if no way is cheap.

Reading a large transposed tensor in C order would pass over its file again for each window, and a
deflated one can only be read from its start. One pass to a scratch file keeps the time linear.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.fingerprints import CHUNK
from streampack.core.layouts import Literal, Member, Runs, Strided, Tiled, Zipped, reach
from streampack.core.tensors import View
from streampack.engine.executors import Executor
from streampack.engine.scratch import Recycler, Scratch, new_scratch
from streampack.engine.spans import Access, Job, Span
from streampack.storage import boxes, members

# A member up to this size is streamed as one span: short enough for Ctrl-C and for a checkpoint.
LARGEST_STREAMED = 128 << 20
# A chunk that two spans share is decoded twice, so a span holds several.
_SLABS_PER_SPAN = 4
_MOST_UNPACKED = 32  # each is an open file
_BAND = 32 << 20  # at least


class Stager:
    def __init__(
        self,
        jobs: Sequence[Job],
        executor: Executor,
        folder: Path | None,
        run_all: Callable[[Iterable[Callable[[], None]], int], None],
    ) -> None:
        """`run_all` runs tasks on the workers, given the bytes that each one cannot do without."""
        self._executor, self._window = executor, executor.window
        self._folder, self._run_all = folder, run_all
        self._users = Counter(filter(None, (_member_of(job.tensor.streamed) for job in jobs)))
        self._unpacked: dict[tuple[Blob, Member], tuple[Blob, int]] = {}

    def spans(self, job: Job, start: int) -> Iterator[Span]:
        """From element `start` on. Called in order, for the jobs that have work left."""
        if (view := job.tensor.streamed) is None:
            return cut(
                job,
                Access(None),
                start,
                max(1, self._window // job.tensor.source.dtype.nbytes(CHUNK)) * CHUNK,
            )
        if isinstance(view.layout, Zipped):
            if _is_streamed(job, view, view.layout):
                return cut(job, Access(view), start, view.count)
            view = self._unzip(job, view, view.layout)
        if view.file.is_remote and isinstance(view.layout, Strided) and not job.is_sample:
            view = self._download(job.name, view, view.layout)
        step = CHUNK * max(1, self._window // view.dtype.nbytes(CHUNK))
        if view.layout is None or isinstance(view.layout, Runs | Literal):
            return cut(job, Access(view), start, step)

        from streampack.engine import gathering

        plan = gathering.plan(view, self._window, self._executor.room)
        if job.is_sample:
            return cut(job, Access(view, None, plan.least_memory), start, step)
        if plan.slab:
            step = max(step, _SLABS_PER_SPAN * prod(plan.slab))
            access = Access(view, plan.slab, plan.least_memory)
            if plan.is_shared:  # Asking for all of the memory keeps a second such span from starting.
                access = access._replace(least_memory=self._executor.max_memory, threads=self._executor.count)
            return cut(job, access, start, step)
        slab = gathering.plan(replace(view, layout=Tiled(plan.tile, ())), self._window).slab
        return self._through_tiles(
            job.name, view, plan.tile, plan.least_memory, cut(job, Access(view, slab), start, step)
        )

    def _download(self, name: str, view: View, layout: Strided) -> View:
        """Reading it in C order would take a request for each short run."""
        size = view.dtype.nbytes(reach(view.shape, layout.strides))
        scratch = new_scratch(self._folder, name, size)

        def copy(start: int) -> None:
            scratch.write(
                memoryview(view.file.read(view.offset + start, min(self._window, size - start))), start
            )

        self._run_all((partial(copy, start) for start in range(0, size, self._window)), 0)
        return replace(view, file=scratch, offset=0)

    def _unzip(self, job: Job, view: View, layout: Zipped) -> View:
        member = layout.member
        key = view.file, member
        if key not in self._unpacked:
            if len(self._unpacked) == _MOST_UNPACKED:
                del self._unpacked[min(self._unpacked, key=lambda held: held[1].size)]
            self._unpacked[key] = view.file, member.offset
            with view.file.open() as descriptor:
                if member.deflated:
                    scratch, position = new_scratch(self._folder, job.name, member.size), 0
                    self._unpacked[key] = scratch, 0
                    for piece in members.content(view.file, descriptor, member):
                        scratch.write(memoryview(piece), position)
                        position += len(piece)
                elif not job.is_sample:
                    for _ in members.content(view.file, descriptor, member):
                        pass  # only its CRC-32 is wanted
        self._users[key] -= 1
        file, offset = self._unpacked[key] if self._users[key] else self._unpacked.pop(key)
        return replace(view, file=file, offset=offset + view.offset, layout=layout.inner)

    def _through_tiles(
        self, name: str, view: View, tile: boxes.Shape, least_memory: int, spans: Iterator[Span]
    ) -> Iterator[Span]:
        """Only the bands of tiles around the current span are kept, so few ever reach the disk."""
        bands, files = _bands(view, tile), Recycler(self._folder, name)
        held: list[tuple[range, Scratch]] = []
        reached = 0
        for span in spans:
            # A span is read in whole rows, which can reach past its ends.
            margin = prod(span.access.slab or ())
            while reached < min(span.stop + margin, view.count):
                elements, box = next(bands)
                reached = elements.stop
                if reached > span.start - margin:
                    scratch = files.lend(view.dtype.nbytes(len(elements)))
                    copy = partial(_copy_tile, view, tile, scratch, elements.start)
                    self._run_all((partial(copy, cell[0]) for cell in boxes.cells(box, tile)), least_memory)
                    held.append((elements, scratch))
            held = [band for band in held if band[0].stop > span.start - margin]
            layout = Tiled(tile, tuple((elements.start, scratch) for elements, scratch in held))
            yield span._replace(
                access=Access(replace(view, file=held[0][1], layout=layout), span.access.slab)
            )


def _member_of(view: View | None) -> tuple[Blob, Member] | None:
    return (view.file, view.layout.member) if view and isinstance(view.layout, Zipped) else None


def _is_streamed(job: Job, view: View, layout: Zipped) -> bool:
    member = layout.member
    is_all = view.offset + view.nbytes == member.size and view.offset <= max(view.nbytes, 1 << 16)
    return layout.inner is None and is_all and (job.is_sample or member.size <= LARGEST_STREAMED)


def cut(job: Job, access: Access, first: int, step: int) -> Iterator[Span]:
    count, step = job.count_due, -(-step // CHUNK) * CHUNK
    return (Span(job, access, start, min(start + step, count)) for start in range(first, count, step))


def _bands(view: View, tile: boxes.Shape) -> Iterator[tuple[range, boxes.Box]]:
    """Boxes of whole tiles that are contiguous in C order, and their elements."""
    band = boxes.grown(view.shape, boxes.slab_around(view.shape, tile), _BAND // view.dtype.block_bytes)
    position = 0
    for _, _, box in boxes.cells(boxes.whole(view.shape), band):
        elements = range(position, position + prod(boxes.shape_of(box)))
        yield elements, box
        position = elements.stop


def _copy_tile(view: View, tile: boxes.Shape, band: Scratch, first: int, coordinates: boxes.Shape) -> None:
    import numpy as np

    from streampack.engine.gathering import box_reader, tile_place
    from streampack.storage.strided import opaque

    start, shape = tile_place(view.shape, tile, coordinates)
    box = tuple(
        range(n * step, n * step + size) for n, step, size in zip(coordinates, tile, shape, strict=True)
    )
    with view.file.open() as descriptor:
        values = box_reader(view, descriptor)(box, np.empty(shape, opaque(view.dtype)))
    band.write(values.reshape(-1).view(np.uint8).data, view.dtype.nbytes(start - first))
