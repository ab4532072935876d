"""Quantizing each row of a matrix to 8 bits, with a scale in the float type that the model runs in."""

from dataclasses import dataclass
from typing import Any

from streampack.core.dtypes import F32, UINT8, DType
from streampack.core.recipes import Accumulator, Conversion, ConversionKernel, Part, Reduction, Space
from streampack.core.tensors import Tensor
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Scales
from streampack.recipes.patches import touched


@dataclass(unsafe_hash=True, slots=True)
class RowScales(Reduction):
    """A column: each row's largest magnitude over the largest code, rounded up so that no code overflows."""

    dtype: DType
    largest_code: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source.shape[0], 1)

    @property
    def text(self) -> str:
        return f"row scales 1 {self.dtype.name} {self.largest_code}"

    def summarize(self, summary: Any, start: int, chunk: memoryview) -> Any:
        return Scales(self.source, 0).summarize(summary, start, chunk)

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        from streampack.recipes.kernels.rowwise import RowScalesAccumulator

        return RowScalesAccumulator(name, self.count, self.dtype, self.largest_code, result, offset)


@dataclass(unsafe_hash=True, slots=True)
class RowQuantized(Conversion):
    """Each value over the scale of its row, as float8_e4m3fn, or as uint8 with 128 for zero."""

    dtype: DType
    scale_dtype: DType
    # Its scales are stored beside it, under this name in place of the last part of its own.
    scales_part: str

    @property
    def scales(self) -> RowScales:
        return RowScales(self.source, self.scale_dtype, 127 if self.dtype == UINT8 else 448)

    @property
    def scale_axis(self) -> int:
        return 0

    def scales_name(self, name: str) -> str:
        return f"{name.rpartition('.')[0]}.{self.scales_part}"

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.source, self.scales

    @property
    def text(self) -> str:
        return f"rows 1 {self.dtype.name} {self.scale_dtype.name}"

    def needs(self, start: int, stop: int) -> list[Part]:
        rows = touched(self.shape[1], start, stop)
        return [Part(0, start, stop), Part(1, rows.start, rows.stop)]

    def kernel(self, name: str) -> ConversionKernel:
        from streampack.recipes.kernels.rowwise import RowKernel

        floats = Cast(self.source, F32, "inf")
        narrow = Cast(floats, self.dtype, "inf").kernel(name) if self.dtype.is_float else None
        return RowKernel(self.shape, self.dtype, self.scale_dtype, floats.kernel(name), narrow)
