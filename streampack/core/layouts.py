"""The ways in which a tensor's bytes differ from little-endian C order. Plain, picklable values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from streampack.core.blobs import Blob
from streampack.core.dtypes import DType

if TYPE_CHECKING:
    from numpy.typing import NDArray

    # Gives a box of a tensor, which has a range for each axis. It may fill and return the array.
    BoxReader = Callable[[tuple[range, ...], NDArray[Any]], NDArray[Any]]


class Run(NamedTuple):
    """A stretch of a protobuf repeated number field."""

    first: int  # index of its first entry within the field
    entries: int
    offset: int
    length: int
    width: int  # bytes per entry; 0 for varints
    tagged: bool  # unpacked: a one-byte tag precedes each entry


@dataclass(frozen=True, slots=True)
class Runs:
    """If they are fewer than the tensor's elements, the last value stands for the rest."""

    runs: tuple[Run, ...]


@dataclass(frozen=True, slots=True)
class Strided:
    """Stored keys hold this class's repr, so its name and fields must stay."""

    strides: tuple[int, ...]  # in elements, none negative
    big_endian: bool = False
    # A checkpoint can record these two as flags, and leave the stored values as they were.
    conjugate: bool = False
    negate: bool = False


class Member(NamedTuple):
    """A file in a zip archive, or bytes that a pickle spells as text."""

    name: str
    offset: int
    stored: int  # its size in the archive
    size: int
    crc: int | None
    deflated: bool  # or otherwise encoded
    encoding: str | None = None  # of such text, in which each character is a byte


@dataclass(frozen=True, slots=True)
class Zipped:
    """In a member that has to be inflated or checked. The view's offset counts from the member's start."""

    member: Member
    inner: Strided | None


@dataclass(frozen=True)
class Chunked:
    """A grid of chunks that are stored apart. A format subclasses this to say how they are decoded."""

    chunk: tuple[int, ...]

    def raw_strides(self) -> tuple[int, ...] | None:
        """Those within a chunk, if a part of one can be read without decoding all of it."""
        return None

    def box_reader(
        self, folder: Blob, descriptor: int, dtype: DType, shape: tuple[int, ...], *, sampling: bool
    ) -> "BoxReader":
        """With `sampling`, the values need not be checked, since a later pass reads them again."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Tiled:
    """Tiles of one shape, each in C order, one after the other. Those at the edges are cropped."""

    tile: tuple[int, ...]
    # The scratch files that hold some of them, each with the number of elements before it.
    bands: tuple[tuple[int, Blob], ...]


@dataclass(frozen=True, slots=True, repr=False)
class Literal:
    """Values that are in memory. The last one stands for all that follow."""

    content: bytes

    def __repr__(self) -> str:
        return f"Literal({xxh3_128_hexdigest(self.content)})"


Layout = Literal | Runs | Strided | Zipped | Chunked | Tiled


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return c_strides(shape[::-1])[::-1]


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last of a strided tensor."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def unless_plain(shape: Sequence[int], layout: Strided) -> Strided | None:
    if 0 in shape:
        return None
    pairs = zip(shape, layout.strides, c_strides(shape), strict=True)
    in_order = all(size == 1 or stride == plain for size, stride, plain in pairs)
    return None if in_order and layout == Strided(layout.strides) else layout
