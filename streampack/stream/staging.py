"""Choosing how a tensor is read, and first copying it to a scratch file if no way is cheap.

Reading a large transposed tensor in C order would pass over its file again for each window, and a
deflated one can only be read from its start. One pass to a scratch file keeps the time linear.
"""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from streampack.errors import OutputError, os_errors_as, size_text
from streampack.model.files import InputFile, Stamp
from streampack.model.layouts import Member, Runs, Tiled, Zipped
from streampack.model.tensors import View
from streampack.pack.folder import TEMPORARY_PREFIX, write_at
from streampack.stream.decoding import boxes, members
from streampack.stream.fingerprints import CHUNK
from streampack.stream.units import Access, Job

# A member up to this size is streamed as one span: short enough for Ctrl-C and for a checkpoint.
LARGEST_STREAMED = 128 << 20
# A chunk that two spans share is decoded twice, so a span holds several.
_SLABS_PER_SPAN = 4


class Scratch(InputFile):
    """Has no name, so no kill can leave it behind. Its last reference closes it."""

    descriptor: int

    @contextmanager
    def open(self) -> Iterator[int]:
        with self.writing():
            yield self.descriptor

    def writing(self) -> AbstractContextManager[None]:
        return os_errors_as(OutputError, f"cannot use {self.path}")

    def __del__(self) -> None:
        os.close(self.descriptor)


class Stager:
    def __init__(
        self,
        jobs: Sequence[Job],
        window: int,
        folder: Path | None,
        run_all: Callable[[Iterable[Callable[[], None]], int], None],
    ) -> None:
        """`run_all` runs tasks on the workers, given the bytes that each one cannot do without."""
        self._window, self._folder, self._run_all = window, folder, run_all
        self._users = Counter(filter(None, (_member_of(job.tensor.source) for job in jobs)))
        self._unpacked: dict[tuple[InputFile, Member], tuple[InputFile, int]] = {}

    def access(self, job: Job, start: int) -> Access:
        """Called once for each job, in order."""
        view = job.tensor.source
        if start == job.count_due:
            return Access(view, None, CHUNK)
        if isinstance(view.layout, Zipped):
            if _is_streamed(job, view.layout):
                return Access(view, None, _whole_chunks(view.count))
            view = self._unzip(job, view.layout)
        step = CHUNK * max(1, self._window // view.dtype.nbytes(CHUNK))
        if view.layout is None or isinstance(view.layout, Runs):
            return Access(view, None, step)

        from streampack.stream.decoding import gathering

        plan = gathering.plan(view, self._window)
        if job.is_sample:
            return Access(view, None, step, plan.floor)
        if plan.slab is None:
            view = self._in_tiles(job.name, view, plan.tile, plan.floor)
            plan = gathering.plan(view, self._window)
        step = max(step, _whole_chunks(_SLABS_PER_SPAN * prod(plan.slab or ())))
        return Access(view, plan.slab, step, plan.floor)

    def _unzip(self, job: Job, layout: Zipped) -> View:
        view, member = job.tensor.source, layout.member
        key = view.file, member
        if key not in self._unpacked:
            self._unpacked[key] = view.file, member.offset
            with view.file.open() as descriptor:
                if member.deflated:
                    scratch, position = self._scratch(job.name, member.size), 0
                    self._unpacked[key] = scratch, 0
                    for piece in members.content(view.file, descriptor, member):
                        with scratch.writing():
                            write_at(scratch.descriptor, memoryview(piece), position)
                        position += len(piece)
                elif not job.is_sample:
                    for _ in members.content(view.file, descriptor, member):
                        pass  # only its CRC-32 is wanted
        self._users[key] -= 1
        file, offset = self._unpacked[key] if self._users[key] else self._unpacked.pop(key)
        return replace(view, file=file, offset=offset + view.offset, layout=layout.inner)

    def _in_tiles(self, name: str, view: View, tile: boxes.Shape, floor: int) -> View:
        scratch = self._scratch(name, view.nbytes)
        tasks = (
            partial(_copy_tile, view, tile, coordinates, box, scratch)
            for coordinates, _, box in boxes.cells(boxes.whole(view.shape), tile)
        )
        self._run_all(tasks, floor)
        return View(view.dtype, view.shape, scratch, 0, Tiled(tile))

    def _scratch(self, name: str, size: int) -> Scratch:
        folder = self._folder or tempfile.gettempdir()
        with os_errors_as(OutputError, f"cannot create a scratch file in {folder}"):
            disk = shutil.disk_usage(folder)
            if disk.total and size > disk.free:
                raise OutputError(
                    f"not enough space in {folder}: reading {name!r} takes a scratch file of "
                    f"{size_text(size)}, and {size_text(disk.free)} is free"
                    + ("" if self._folder else "; TMPDIR chooses another folder")
                )
            with tempfile.TemporaryFile(dir=folder, prefix=TEMPORARY_PREFIX) as file:
                stamp = Stamp.of(os.fstat(file.fileno()))._replace(size=size)
                descriptor = os.dup(file.fileno())
        scratch = Scratch(f"a scratch file in {folder}", stamp)
        scratch.descriptor = descriptor
        return scratch


def _member_of(view: View) -> tuple[InputFile, Member] | None:
    return (view.file, view.layout.member) if isinstance(view.layout, Zipped) else None


def _is_streamed(job: Job, layout: Zipped) -> bool:
    view, member = job.tensor.source, layout.member
    is_all = view.offset + view.nbytes == member.size and view.offset <= max(view.nbytes, 1 << 16)
    return layout.inner is None and is_all and (job.is_sample or member.size <= LARGEST_STREAMED)


def _whole_chunks(count: int) -> int:
    return -(-count // CHUNK) * CHUNK


def _copy_tile(view: View, tile: boxes.Shape, coordinates: boxes.Shape, box: boxes.Box, to: Scratch) -> None:
    import numpy as np

    from streampack.stream.decoding.gathering import box_reader, tile_place
    from streampack.stream.decoding.strided import opaque

    start, shape = tile_place(view.shape, tile, coordinates)
    with view.file.open() as descriptor:
        values = box_reader(view, descriptor)(box, np.empty(shape, opaque(view.dtype)))
    with to.writing():
        write_at(to.descriptor, values.reshape(-1).view(np.uint8).data, view.dtype.nbytes(start))
