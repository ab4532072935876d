"""Float conversion in C. A chunk with infinity, NaN or a value near overflow is left to numpy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from streampack import native
from streampack.core.dtypes import DType
from streampack.core.recipes import ConversionKernel
from streampack.recipes.twins.buffers import OutputBuffer

if TYPE_CHECKING:
    from numpy.typing import NDArray


class CastTwin:
    def __init__(self, source: DType, target: DType, numpy_kernel: Callable[[], ConversionKernel]) -> None:
        self._source, self._target, self._numpy_kernel = source, target, numpy_kernel
        self._output = OutputBuffer()

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        source, target = self._source, self._target
        output = self._output.take(len(parts[0]) // source.block_bytes * target.block_bytes)
        if not native.extension.cast(source.name, target.name, parts[0], output):
            output[:] = self._numpy_kernel()(start, parts)
        return output

    def restored(self) -> "NDArray[Any]":
        import numpy as np

        return np.frombuffer(self._output.last, self._target.numpy())
