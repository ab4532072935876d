"""The geometry of reading a tensor in boxes: one range of indexes on each axis."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from streampack.core.layouts import c_strides

Shape = tuple[int, ...]
Box = tuple[range, ...]


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indexes.start, indexes.stop) for indexes in box)


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def corner_offset(box: Box, strides: Sequence[int]) -> int:
    return sum(indexes.start * stride for indexes, stride in zip(box, strides, strict=True))


def overlap(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )


def within(inner: Box, outer: Box) -> Box:
    """With its indexes counted from the outer box's corner."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def exact_cover(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest contiguous boxes that hold the elements from `start` to `stop`, and no others."""
    strides = c_strides(shape)
    while start < stop:
        axis = next(axis for axis, step in enumerate(strides) if start % step == 0 and step <= stop - start)
        steps = min((stop - start) // strides[axis], shape[axis] - start // strides[axis] % shape[axis])
        indexes = [start // stride % size for size, stride in zip(shape, strides, strict=True)]
        lengths = [1] * axis + [steps, *shape[axis + 1 :]]
        yield tuple(range(index, index + length) for index, length in zip(indexes, lengths, strict=True))
        start += steps * strides[axis]


def grid(shape: Sequence[int], cell: Sequence[int]) -> Shape:
    """How many cells there are along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, cell, strict=True))


def cells(box: Box, cell: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """For each cell that the box touches: its coordinates, and their overlap in the cell and in the box."""

    def along(indexes: range, step: int) -> Iterator[tuple[int, range, range]]:
        for number in range(indexes.start // step, -(-indexes.stop // step)):
            origin = number * step
            start, stop = max(indexes.start, origin), min(indexes.stop, origin + step)
            yield (
                number,
                range(start - origin, stop - origin),
                range(start - indexes.start, stop - indexes.start),
            )

    for parts in product(*map(along, box, cell)):
        coordinates, in_cell, in_box = zip(*parts, strict=True)
        yield coordinates, in_cell, in_box


def slab_around(shape: Shape, grain: Shape) -> Shape:
    """The shape of the smallest box that is contiguous in C order and made of whole `grain` boxes."""
    axis = next((axis for axis, size in enumerate(grain) if size > 1), len(shape) - 1)
    return (*grain[: axis + 1], *shape[axis + 1 :])


def grown(shape: Shape, box: Shape, elements: int) -> Shape:
    """A multiple of the box, with up to this many elements. The last axes grow first."""
    result = list(box)
    for axis in reversed(range(len(shape))):
        result[axis] = min(shape[axis], result[axis] * max(1, elements // prod(result)))
        if result[axis] < shape[axis]:
            break
    return tuple(result)


def grain_of(shape: Shape, strides: Sequence[int], elements: int) -> Shape:
    """The shape of the smallest box that can be read in runs of about this many stored elements."""
    grain = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[axis]:
            grain[axis] = min(shape[axis], max(1, elements // max(strides[axis], prod(grain))))
            if grain[axis] < shape[axis]:
                break
    return tuple(grain)


def covers(shape: Shape, slab: Shape, start: int, stop: int) -> Iterator[tuple[Box, int, int]]:
    """Cover the elements from `start` to `stop`, in C order, with contiguous boxes.

    Each box lies within one cell of the shape `slab`, and comes with the start and the stop of its wanted
    elements.
    """
    strides = c_strides(shape)
    axis = max((axis for axis in range(len(shape)) if slab[axis] < shape[axis]), default=0)
    while start < stop:
        index = start // strides[axis] % shape[axis]
        rows = min(shape[axis], (index // slab[axis] + 1) * slab[axis]) - index
        end = min(stop, (start // strides[axis] + rows) * strides[axis])
        box = _contiguous_box(shape, strides, start, end - 1)
        origin = corner_offset(box, strides)
        yield box, start - origin, end - origin
        start = end


def _contiguous_box(shape: Shape, strides: Shape, first: int, last: int) -> Box:
    box = []
    for size, stride in zip(shape, strides, strict=True):
        box.append(range(first // stride % size, last // stride % size + 1))
        if len(box[-1]) > 1:
            break
    return (*box, *whole(shape[len(box) :]))
