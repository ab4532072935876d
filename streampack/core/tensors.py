"""Lazy tensors: where the bytes lie, and what to do to them. Plain, picklable values.

None is ever changed. Those that exist for each tensor are not frozen, which would make them slow to create.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

from streampack.core.blobs import InputFile
from streampack.core.dtypes import F32, INT8, DType
from streampack.core.layouts import Derived, Layout, Runs, Zipped

MAX_RANK = 64  # numpy's limit
_MAX_ELEMENTS = 1 << 58  # so that a size in bytes fits a signed 64-bit number

# Part of the keys. Raise one when its kernel's results change.
_CAST_VERSION = 1
_INT8_VERSION = 1
# A quantized tensor's scales have its name and this.
SCALE_SUFFIX = ".scale"


@dataclass(unsafe_hash=True, slots=True)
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
    def origin(self) -> "View":
        """What is hashed in order to know it."""
        return self.layout.origin if isinstance(self.layout, Derived) else self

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


@dataclass(unsafe_hash=True, slots=True)
class _Retyped:
    source: View
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.count)


@dataclass(unsafe_hash=True, slots=True)
class Cast(_Retyped):
    on_overflow: str
    # From f32 to bf16 by dropping bits, as MACE does.
    truncates: bool = False

    @property
    def recipe(self) -> str:
        """Everything besides the source's fingerprint that decides the bytes."""
        return f"cast {_CAST_VERSION} {self.dtype.name} {self.on_overflow}{' truncated' * self.truncates}"


class Grid(NamedTuple):
    """The values that a uint8 tensor can stand for."""

    scale: float
    zero: int
    # The runtime finds the real one from each input, and this one is only an estimate.
    is_dynamic: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        return -self.zero * self.scale, (255 - self.zero) * self.scale


@dataclass(unsafe_hash=True, slots=True)
class Stepped(_Retyped):
    """Each value over `scale`, rounded, plus `zero`; from `least` up to the largest integer of the dtype."""

    scale: float
    zero: int
    least: int

    @property
    def recipe(self) -> str:
        return f"steps {_INT8_VERSION} {self.dtype.name} {self.scale!r} {self.zero} {self.least}"


@dataclass(frozen=True, slots=True)
class Scales:
    """For each index of the source's axis: the largest magnitude there, over 127."""

    source: View
    axis: int
    # The values are to be restored in f16, and so must fit that.
    for_f16: bool = False

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,)

    @property
    def count(self) -> int:
        return self.source.shape[self.axis]

    @property
    def nbytes(self) -> int:
        return F32.nbytes(self.count)

    @property
    def scales(self) -> Self:
        return self

    @property
    def recipe(self) -> str:
        return f"scales {_INT8_VERSION} {self.axis}{' f16' * self.for_f16}"


@dataclass(frozen=True, slots=True)
class Quantized:
    scales: Scales

    @property
    def source(self) -> View:
        return self.scales.source

    @property
    def axis(self) -> int:
        return self.scales.axis

    @property
    def dtype(self) -> DType:
        return INT8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def nbytes(self) -> int:
        return self.count

    @property
    def recipe(self) -> str:
        return f"int8 {_INT8_VERSION} {self.axis}"


Tensor = View | Cast | Stepped | Quantized | Scales


def shape_fault(shape: Sequence[object]) -> str | None:
    """Why a shape read from a file cannot be one."""
    if len(shape) > MAX_RANK:
        return f"has rank {len(shape)}, above the limit of {MAX_RANK}"
    sizes = [size for size in shape if type(size) is int and size >= 0]
    if len(sizes) < len(shape) or prod(size or 1 for size in sizes) > _MAX_ELEMENTS:
        return f"has the impossible shape {list(shape)}"
    return None
