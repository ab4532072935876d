"""Symmetric int8 quantization with a scale for each channel."""

from dataclasses import dataclass
from typing import Any

from streampack import native
from streampack.core.dtypes import F32, INT8, DType
from streampack.core.recipes import Accumulator, Conversion, ConversionKernel, Part, Reduction, Space
from streampack.core.tensors import Tensor
from streampack.recipes.channels import channel_runs
from streampack.recipes.twins import int8 as twins

# Stored keys hold it. Raise it when the results change.
_KERNEL_VERSION = 1


@dataclass(unsafe_hash=True, slots=True)
class Scales(Reduction):
    """For each index of the source's axis: the largest magnitude there, over 127."""

    axis: int
    # The values are to be restored in f16, and so must fit that.
    for_f16: bool = False

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source.shape[self.axis],)

    @property
    def text(self) -> str:
        return f"scales {_KERNEL_VERSION} {self.axis}{' f16' * self.for_f16}"

    def summarize(self, summary: Any, start: int, chunk: memoryview) -> Any:
        from streampack.recipes.kernels import int8

        find_largest = twins.find_largest if native.takes(self.source.dtype.name) else int8.find_largest
        return int8.summarize(self.source, self.axis, summary, start, chunk, find_largest)

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        from streampack.recipes.kernels.int8 import ScalesAccumulator

        return ScalesAccumulator(name, self.source, self.axis, self.for_f16, result, offset)


@dataclass(unsafe_hash=True, slots=True)
class Quantized(Conversion):
    """Each value over the scale of its channel, rounded."""

    scales: Scales

    @property
    def dtype(self) -> DType:
        return INT8

    @property
    def scale_axis(self) -> int:
        return self.scales.axis

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.source, self.scales

    @property
    def text(self) -> str:
        return f"int8 {_KERNEL_VERSION} {self.scale_axis}"

    def needs(self, start: int, stop: int) -> list[Part]:
        runs = channel_runs(self.shape, self.scale_axis, start, stop - start)
        return [Part(0, start, stop), *(Part(1, run.channels.start, run.channels.stop) for run in runs)]

    def kernel(self, name: str) -> ConversionKernel:
        if native.takes(self.source.dtype.name):
            return twins.QuantizeTwin(self.source, self.scale_axis)
        from streampack.recipes.kernels.int8 import QuantizeKernel

        return QuantizeKernel(self.source, self.scale_axis)
