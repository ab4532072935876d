"""Tensors as trees: a leaf is a view of a blob, and any other node is computed as recipes.py describes.

They are plain, picklable values that describe bytes and hold none. None is ever changed, although they are
not frozen, since frozen dataclasses are slow to create and a model can have a million tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.layouts import Layout, Runs, Zipped

MAX_RANK = 64  # numpy's limit
_MAX_ELEMENTS = 1 << 58  # so that a size in bytes fits a signed 64-bit number

# A quantized tensor's scales have its name and this.
SCALE_SUFFIX = ".scale"


class Tensor:
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def dtype(self) -> DType: ...

        @property
        def shape(self) -> tuple[int, ...]: ...

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.shape))

    @property
    def source(self) -> "Tensor":
        """For a conversion or a reduction, the tensor that it is made from. Any other is its own source."""
        return self

    @property
    def scale_axis(self) -> int | None:
        """The axis that its scales run along, if those are stored as a tensor beside it."""
        return None

    def scales_name(self, name: str) -> str:
        """The name of those scales, given its own."""
        return name + SCALE_SUFFIX

    @property
    def leaves(self) -> "tuple[View, ...]":
        """The views whose fingerprints, with the formula, make its key."""
        raise NotImplementedError

    @property
    def formula(self) -> str:
        """The text of all its recipes. Stored keys hold it, so a released text must never change."""
        raise NotImplementedError

    @property
    def streamed(self) -> "View | None":
        """The view that is read in step with the result, element for element."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        """A key for memos: while the first leaf's blob is unchanged, equal places hold equal values."""
        return f"{self.formula} {[(leaf.file.stamp, leaf.place) for leaf in self.leaves]}"


@dataclass(unsafe_hash=True, slots=True)
class View(Tensor):
    """A tensor in a blob: little-endian in C order at `offset`, unless it has a `layout`."""

    dtype: DType
    shape: tuple[int, ...]
    file: Blob
    offset: int
    layout: Layout | None = None

    @property
    def leaves(self) -> "tuple[View, ...]":
        return (self,)

    @property
    def formula(self) -> str:
        return ""

    @property
    def streamed(self) -> "View":
        return self

    @property
    def place(self) -> str:
        place = f"{self.offset} {_type_text(self.dtype.name, self.shape)}"
        return place if self.layout is None or isinstance(self.layout, Runs) else f"{place} {self.layout}"

    @property
    def file_offset(self) -> int:
        """Where its first element lies, or else the deflated member that holds it."""
        if not isinstance(self.layout, Zipped):
            return self.offset
        return self.layout.member.offset + (0 if self.layout.member.deflated else self.offset)


@lru_cache(maxsize=1024)
def _type_text(dtype: str, shape: tuple[int, ...]) -> str:
    """Most tensors of a model share a few shapes, and printing a tuple is slow."""
    return f"{dtype} {shape}"


def shape_fault(shape: Sequence[object]) -> str | None:
    """Why a shape read from a file cannot be one."""
    if len(shape) > MAX_RANK:
        return f"has rank {len(shape)}, above the limit of {MAX_RANK}"
    elements = 1
    for size in shape:
        if type(size) is not int or size < 0 or (elements := elements * (size or 1)) > _MAX_ELEMENTS:
            return f"has the impossible shape {list(shape)}"
    return None
