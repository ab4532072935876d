"""Lazy tensors: where the bytes lie, and what to do to them. Plain, picklable values."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

from streampack.model.dtypes import DType
from streampack.model.files import InputFile

MAX_RANK = 64  # numpy's limit
_MAX_ELEMENTS = 1 << 58  # so that a size in bytes fits a signed 64-bit number

# Part of every cast's key. Raise it when a kernel's results change.
_CAST_VERSION = 1


class Run(NamedTuple):
    """A stretch of a protobuf repeated number field."""

    first: int  # index of its first entry within the field
    entries: int
    offset: int
    length: int
    width: int  # bytes per entry; 0 for varints
    tagged: bool  # unpacked: a one-byte tag precedes each entry


@dataclass(frozen=True, slots=True)
class View:
    """A tensor in a file: little-endian in C order at `offset`, or else encoded in `runs`."""

    dtype: DType
    shape: tuple[int, ...]
    file: InputFile
    offset: int
    runs: tuple[Run, ...] = ()

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)

    @property
    def source(self) -> Self:
        return self

    @property
    def recipe(self) -> str:
        return ""


@dataclass(frozen=True, slots=True)
class Cast:
    source: View
    dtype: DType
    on_overflow: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)

    @property
    def recipe(self) -> str:
        """Everything besides the source's fingerprint that decides the bytes."""
        return f"cast {_CAST_VERSION} {self.dtype.name} {self.on_overflow}"


Tensor = View | Cast


def shape_fault(shape: Sequence[object]) -> str | None:
    """Why a shape read from a file cannot be one."""
    if len(shape) > MAX_RANK:
        return f"has rank {len(shape)}, above the limit of {MAX_RANK}"
    sizes = [size for size in shape if type(size) is int and size >= 0]
    if len(sizes) < len(shape) or prod(size or 1 for size in sizes) > _MAX_ELEMENTS:
        return f"has the impossible shape {list(shape)}"
    return None
