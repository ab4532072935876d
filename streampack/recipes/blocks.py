"""Quantizing a tensor in blocks, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from streampack import native
from streampack.core.dtypes import F32, DType
from streampack.core.errors import ConversionError
from streampack.core.recipes import Conversion, ConversionKernel, Kernel, Part, Recipe
from streampack.core.tensors import Tensor, View
from streampack.recipes.cast import Cast

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Stored keys hold it. Raise it when the results change, as they do with other trials or another search.
_KERNEL_VERSION = 1


@dataclass(unsafe_hash=True, slots=True)
class BlockQuantized(Conversion):
    """The source's rows must be whole blocks."""

    dtype: DType
    # How much an error counts in each column, as f32: a row for each matrix along the first axes.
    importance: View | None = None
    importance_digest: str = ""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.source, self.importance) if self.importance else (self.source,)

    @property
    def text(self) -> str:
        return f"blocks {_KERNEL_VERSION} {self.dtype.name} {self.importance_digest}"

    def needs(self, start: int, stop: int) -> list[Part]:
        if not self.importance:
            return [Part(0, start, stop)]
        width, matrix = self.shape[-1], prod(self.shape[-2:])
        return [Part(0, start, stop), Part(1, start // matrix * width, -(-stop // matrix) * width)]

    def kernel(self, name: str) -> ConversionKernel:
        return _Quantizer(name, self)


class _Quantizer:
    def __init__(self, name: str, recipe: BlockQuantized) -> None:
        self._name, self._recipe = name, recipe
        self._widen = None if recipe.source.dtype == F32 else Cast(recipe.source, F32, "inf").kernel(name)
        self._last = memoryview(b"")

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        if native.is_active():
            from streampack.recipes.twins.blocks import quantized
        else:
            from streampack.recipes.kernels.block_search import quantized

        values = self._widen(start, parts[:1]) if self._widen else parts[0]
        importance = self._importance(start, len(values) // F32.block_bytes, parts[1]) if parts[1:] else b""
        if (blocks := quantized(self._recipe.dtype, values, importance)) is None:
            raise ConversionError(
                f"tensor {self._name!r} holds NaN, infinity or a value beyond 65,504, which "
                f"{self._recipe.dtype.name} cannot hold; keep it with --rule NAME=keep"
            )
        self._last = blocks
        return blocks

    def _importance(self, start: int, count: int, rows: memoryview) -> bytes:
        """A number for each element."""
        width, matrix, size = self._recipe.shape[-1], prod(self._recipe.shape[-2:]), F32.block_bytes
        pieces, position = [], start
        for offset in range(0, len(rows), width * size):
            taken = min(start + count, (position // matrix + 1) * matrix) - position
            repeated = bytes(rows[offset : offset + width * size]) * (taken // width + 2)
            pieces.append(repeated[position % width * size :][: taken * size])
            position += taken
        return b"".join(pieces)

    def restored(self) -> "NDArray[Any]":
        from streampack.recipes.kernels.block_bits import dequantized

        return dequantized(self._recipe.dtype, self._last)


@dataclass(unsafe_hash=True, slots=True)
class Dequantized(Recipe):
    """It is no Conversion, since a pass that converts it further has to start from these values."""

    blocks: Tensor

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.blocks,)

    @property
    def text(self) -> str:
        return "dequantized 1 "

    def kernel(self, name: str) -> Kernel:
        from streampack.recipes.kernels.block_bits import dequantized

        return lambda start, parts: dequantized(self.blocks.dtype, parts[0]).data.cast("B")
