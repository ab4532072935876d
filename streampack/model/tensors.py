"""Lazy tensors: where the bytes lie, and what to do to them. Plain, picklable values."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

from streampack.model.dtypes import DType
from streampack.model.files import InputFile
from streampack.model.layouts import Layout, Runs, Zipped

MAX_RANK = 64  # numpy's limit
_MAX_ELEMENTS = 1 << 58  # so that a size in bytes fits a signed 64-bit number

# Part of every cast's key. Raise it when a kernel's results change.
_CAST_VERSION = 1


@dataclass(frozen=True, slots=True)
class View:
    """A tensor in a file: little-endian in C order at `offset`, unless it has a `layout`."""

    dtype: DType
    shape: tuple[int, ...]
    file: InputFile
    offset: int
    layout: Layout | None = None

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)

    @property
    def file_offset(self) -> int:
        """Where its first element lies, or else the deflated member that holds it."""
        if not isinstance(self.layout, Zipped):
            return self.offset
        return self.layout.member.offset + (0 if self.layout.member.deflated else self.offset)

    @property
    def place(self) -> str:
        """Within one state of its file, equal places hold equal values."""
        place = f"{self.offset} {self.dtype.name} {self.shape}"
        return place if self.layout is None or isinstance(self.layout, Runs) else f"{place} {self.layout}"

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
