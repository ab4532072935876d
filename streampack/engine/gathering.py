"""Reading strided, chunked and tiled tensors in C order, a slab at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import numpy as np

from streampack.core.fingerprints import SAMPLE
from streampack.core.layouts import Chunked, Strided, Tiled, c_strides
from streampack.core.tensors import View
from streampack.storage import boxes
from streampack.storage.boxes import Box, Shape
from streampack.storage.strided import Array, apply_flags, gather, opaque

# Bytes. Shorter reads than the first are too slow to go on with; tiles aim for the second.
_SHORTEST_READ, _GOOD_READ = 2 << 10, 8 << 10
_SLAB, _TILE = 4 << 20, 8 << 20


class Plan(NamedTuple):
    # A contiguous box that is read at once. None if none is both small and cheap to read.
    slab: Shape | None
    # The box in which to copy such a tensor to a scratch file.
    tile: Shape
    # The bytes of a chunk that has to be decoded whole.
    least_memory: int
    # The slab is too large for one worker's part of the memory, so all threads read it together.
    is_shared: bool


def shape_of(view: View) -> Shape:
    return view.shape or (1,)


def plan(view: View, window: int, room: int = 0) -> Plan:
    """To spare a scratch file, a strided tensor's slab may take the `room` of all workers."""
    shape, size, layout = shape_of(view), view.dtype.block_bytes, view.layout
    cell, strides, least_memory = shape, None, 0
    if isinstance(layout, Strided):
        strides = layout.strides or (1,)
    elif isinstance(layout, Chunked):
        cell = tuple(map(min, layout.chunk or (1,), shape))
        strides = layout.raw_strides()
        least_memory = 0 if strides else prod(layout.chunk) * size
    else:
        strides = c_strides(shape)

    def grain(read: int) -> Shape:
        return boxes.grain_of(cell, strides, read // size) if strides else cell

    slab = boxes.slab_around(shape, grain(_SHORTEST_READ))
    is_small = prod(slab) * size <= max(window, least_memory)
    is_shared = not is_small and isinstance(layout, Strided) and prod(slab) * size <= room
    return Plan(
        boxes.grown(shape, slab, min(window, _SLAB) // size) if is_small or is_shared else None,
        boxes.grown(shape, grain(_GOOD_READ), min(window, _TILE) // size),
        least_memory,
        is_shared,
    )


def pieces(
    view: View, descriptor: int, start: int, stop: int, slab: Shape | None, threads: int
) -> Iterator[memoryview]:
    """Elements `start` to `stop`. Without a slab, a few of them are taken to be a sample."""
    shape, read = (
        shape_of(view),
        box_reader(view, descriptor, sampling=slab is None and stop <= SAMPLE, threads=threads),
    )
    if slab is None and stop > SAMPLE:
        slab = boxes.grown(shape, (1,) * len(shape), _SLAB // view.dtype.block_bytes)
    buffer = np.empty(0, opaque(view.dtype))
    for box, first, last in boxes.covers(shape, slab or shape, start, stop):
        count = prod(boxes.shape_of(box))
        if count > len(buffer):
            del buffer
            buffer = np.empty(max(count, prod(slab or ())), opaque(view.dtype))
        yield (
            read(box, buffer[:count].reshape(boxes.shape_of(box))).reshape(-1)[first:last].view(np.uint8).data
        )


def box_reader(
    view: View, descriptor: int, *, sampling: bool = False, threads: int = 1
) -> Callable[[Box, Array], Array]:
    """What gives a box of the tensor, contiguous and of an opaque type. It may use the array for that."""
    layout, nbytes = view.layout, view.dtype.nbytes
    if isinstance(layout, Chunked):
        return layout.box_reader(view.file, descriptor, view.dtype, view.shape, sampling=sampling)

    def read_strided(layout: Strided, box: Box, out: Array) -> Array:
        strides = layout.strides or (1,)

        def read_part(in_box: Box) -> None:
            offset = view.offset + nbytes(
                boxes.corner_offset(box, strides) + boxes.corner_offset(in_box, strides)
            )
            gather(out[boxes.slices(in_box)], view.file, descriptor, offset, strides)

        if threads == 1:
            read_part(boxes.whole(out.shape))
        else:
            # Cutting the axis with the longest stride leaves each run whole.
            axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
            part = (*out.shape[:axis], -(-out.shape[axis] // threads), *out.shape[axis + 1 :])
            with ThreadPoolExecutor(threads, "streampack-read") as helpers:
                list(helpers.map(read_part, (cell[2] for cell in boxes.cells(boxes.whole(out.shape), part))))
        apply_flags(out, view.dtype, layout)
        return out

    def read_tiled(layout: Tiled, box: Box, out: Array) -> Array:
        for coordinates, in_tile, in_box in boxes.cells(box, layout.tile):
            start, tile = tile_place(shape_of(view), layout.tile, coordinates)
            strides = c_strides(tile)
            first, file = next(band for band in reversed(layout.bands) if band[0] <= start)
            offset = nbytes(start - first + boxes.corner_offset(in_tile, strides))
            with file.open() as band:
                gather(out[boxes.slices(in_box)], file, band, offset, strides)
        return out

    if isinstance(layout, Tiled):
        return lambda box, out: read_tiled(layout, box, out)
    assert isinstance(layout, Strided)
    return lambda box, out: read_strided(layout, box, out)


def tile_place(shape: Shape, tile: Shape, coordinates: Shape) -> tuple[int, Shape]:
    """How many elements come before a tile, and its cropped shape."""
    cropped = tuple(
        min(step, size - n * step) for size, step, n in zip(shape, tile, coordinates, strict=True)
    )
    before = (
        prod(cropped[:axis]) * coordinates[axis] * tile[axis] * prod(shape[axis + 1 :])
        for axis in range(len(shape))
    )
    return sum(before), cropped
