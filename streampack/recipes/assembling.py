"""A tensor that was saved in pieces, each of which is a box in it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from xxhash import xxh3_128_hexdigest

from streampack.core.dtypes import DType
from streampack.core.layouts import c_strides
from streampack.core.recipes import Kernel, Part, Recipe
from streampack.core.tensors import Tensor
from streampack.storage import boxes
from streampack.storage.boxes import Box, Shape

_MOST_CUT_AXES = 8


def assembled(shape: Shape, pieces: dict[Shape, Tensor]) -> Tensor | None:
    """`pieces` are by the index of their first element. None unless they fill the shape exactly once."""
    if any(len(corner) != len(shape) or len(piece.shape) != len(shape) for corner, piece in pieces.items()):
        return None
    if whole := next((piece for piece in pieces.values() if piece.shape == shape), None):
        return whole if sum(piece.count for piece in pieces.values()) == whole.count else None
    corners = sorted(corner for corner, piece in pieces.items() if piece.count)
    tensors = tuple(pieces[corner] for corner in corners)
    places = tuple(
        tuple(range(first, first + size) for first, size in zip(corner, piece.shape, strict=True))
        for corner, piece in zip(corners, tensors, strict=True)
    )
    is_whole = len({piece.dtype for piece in tensors}) == 1 and _tiles(shape, places)
    return Assembled(tensors, places, shape) if is_whole else None


def _tiles(shape: Shape, places: Sequence[Box]) -> bool:
    """Boxes tile another if their corners, counted with alternating signs, cancel down to its corners."""
    whole = boxes.whole(shape)
    cut = [axis for axis, indexes in enumerate(whole) if any(box[axis] != indexes for box in places)]
    if len(cut) > _MOST_CUT_AXES:
        return False
    corners = Counter[tuple[int, ...]]()
    for box, sign in ((whole, -1), *((box, 1) for box in places)):
        for ends in product((0, 1), repeat=len(cut)):
            corner = (box[axis].stop if end else box[axis].start for axis, end in zip(cut, ends, strict=True))
            corners[tuple(corner)] += sign * (-1) ** sum(ends)
    return not any(corners.values())


@dataclass(unsafe_hash=True, slots=True)
class Assembled(Recipe):
    STREAMS_FIRST_INPUT = False

    pieces: tuple[Tensor, ...]
    places: tuple[Box, ...]
    result_shape: Shape

    @property
    def dtype(self) -> DType:
        return self.pieces[0].dtype

    @property
    def shape(self) -> Shape:
        return self.result_shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.pieces

    @property
    def text(self) -> str:
        return f"assembled 1 {self.shape} {xxh3_128_hexdigest(repr(self.places).encode())} "

    def needs(self, start: int, stop: int) -> list[Part]:
        return [part for _, overlaps in self._overlaps(start, stop) for _, part in overlaps]

    def kernel(self, name: str) -> Kernel:
        import numpy as np

        element = np.dtype(f"V{self.dtype.block_bytes}")

        def assemble(start: int, parts: Sequence[memoryview]) -> memoryview:
            if len(parts) == 1:
                return parts[0]
            result, given = np.empty(sum(map(len, parts)) // element.itemsize, element), iter(parts)
            rest = result
            for shape, overlaps in self._overlaps(start, start + len(result)):
                box, rest = rest[: prod(shape)].reshape(shape), rest[prod(shape) :]
                for inner, _ in overlaps:
                    box[boxes.slices(inner)] = np.frombuffer(next(given), element).reshape(
                        boxes.shape_of(inner)
                    )
            return result.view(np.uint8).data

        return assemble

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Shape, list[tuple[Box, Part]]]]:
        """The shape of each box of the range, and where in it each part of a piece belongs.

        The boxes are contiguous in C order, and so their overlap with a piece is contiguous in that piece.
        """
        for box in boxes.exact_cover(self.shape, start, stop):
            found = []
            for number, place in enumerate(self.places):
                if place[0].start >= box[0].stop:  # The pieces are sorted.
                    break
                if place[0].stop > box[0].start and all(shared := boxes.overlap(box, place)):
                    first = boxes.corner_offset(boxes.within(shared, place), c_strides(boxes.shape_of(place)))
                    part = Part(number, first, first + prod(boxes.shape_of(shared)))
                    found.append((boxes.within(shared, box), part))
            yield boxes.shape_of(box), found
