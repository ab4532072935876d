"""The ways in which a tensor's bytes differ from little-endian C order. Plain, picklable values."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from streampack.core.blobs import InputFile

if TYPE_CHECKING:
    from streampack.core.tensors import View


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
    strides: tuple[int, ...]  # in elements, none negative
    big_endian: bool = False
    # PyTorch saves these two as flags, not in the values.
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


@dataclass(frozen=True, slots=True)
class Chunked:
    """A zarr array. The view's file is its folder."""

    chunk: tuple[int, ...]  # what is encoded at once
    prefix: tuple[str, ...]  # of a file's key, before the coordinates
    separator: str
    stored: str  # numpy's string for the little-endian type that the codecs work on
    fill: bytes  # one element
    # A JSON list of the steps that encoded a chunk: see stream/decoding/codecs.py.
    coding: str
    # With sharding, the step that gathers chunks into a file, as JSON.
    shards: str | None
    strict: bool  # a missing chunk is an error


@dataclass(frozen=True, slots=True)
class Tiled:
    """Tiles of one shape, each in C order, one after the other. Those at the edges are cropped."""

    tile: tuple[int, ...]
    # The scratch files that hold some of them, each with the number of elements before it.
    bands: tuple[tuple[int, InputFile], ...]


@dataclass(frozen=True, slots=True, repr=False)
class Literal:
    """Values that are in memory. The last one stands for all that follow."""

    content: bytes

    def __repr__(self) -> str:
        return f"Literal({xxh3_128_hexdigest(self.content)})"


@dataclass(frozen=True, slots=True, repr=False)
class Derived:
    """A recipe over another view. It is known by that view's fingerprint, and so only evaluated if new."""

    origin: "View"
    inner: "View"  # the origin in the shape and order of the result
    # Each value is multiplied by its factor, and its offset is added. They are f32, along this axis, or lone.
    axis: int = 0
    factors: bytes = b""
    offsets: bytes = b""

    def __repr__(self) -> str:
        numbers = xxh3_128_hexdigest(self.factors + self.offsets)
        order = self.inner.layout if isinstance(self.inner.layout, Strided) else None
        start = self.inner.offset - self.origin.offset
        return f"derived 1 {start} {self.inner.shape} {order} {self.axis} {len(self.factors)} {numbers}"


Layout = Literal | Derived | Runs | Strided | Zipped | Chunked | Tiled
Step = dict[str, Any]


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
