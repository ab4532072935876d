"""Both passes of int8 in C."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from streampack import native
from streampack.core.dtypes import DType
from streampack.core.tensors import Tensor
from streampack.recipes.channels import ChannelRun, channel_runs
from streampack.recipes.twins.buffers import OutputBuffer

if TYPE_CHECKING:
    from numpy.typing import NDArray


def find_largest(dtype: DType, run: ChannelRun, chunk: memoryview, largest: bytearray) -> None:
    native.extension.find_largest(dtype.name, run.shape, run.bytes_in(chunk, dtype), largest)


class QuantizeTwin:
    def __init__(self, source: Tensor, axis: int) -> None:
        self._dtype, self._shape, self._axis = source.dtype, source.shape, axis
        self._output = OutputBuffer()
        self._runs: list[tuple[ChannelRun, memoryview]] = []

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        dtype = self._dtype
        output = self._output.take(len(parts[0]) // dtype.block_bytes)
        runs = channel_runs(self._shape, self._axis, start, len(output))
        self._runs = list(zip(runs, parts[1:], strict=True))
        for run, scales in self._runs:
            native.extension.quantize(
                dtype.name, run.shape, run.bytes_in(parts[0], dtype), scales, output[run.part]
            )
        return output

    def restored(self) -> "NDArray[Any]":
        from streampack.recipes.kernels.int8 import dequantized

        return dequantized(self._output.last, self._runs)
