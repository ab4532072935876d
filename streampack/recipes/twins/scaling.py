"""Scaling and shifting in C. A chunk whose results are not all finite is left to numpy."""

from collections.abc import Sequence

from streampack import native
from streampack.core.dtypes import F32
from streampack.core.recipes import Kernel
from streampack.recipes.channels import ChannelFactors
from streampack.recipes.twins.buffers import OutputBuffer


class ScalingTwin:
    def __init__(self, scaling: ChannelFactors, numpy_kernel: Kernel) -> None:
        self._scaling, self._numpy_kernel = scaling, numpy_kernel
        self._output = OutputBuffer()

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        scaling, dtype = self._scaling, self._scaling.source.dtype
        count = len(parts[0]) // dtype.block_bytes
        output = self._output.take(F32.nbytes(count))
        for run in scaling.runs(start, count):
            channels = slice(F32.nbytes(run.channels.start), F32.nbytes(run.channels.stop))
            numbers = scaling.factors[channels], scaling.offsets[channels]
            values, results = run.bytes_in(parts[0], dtype), run.bytes_in(output, F32)
            if not native.extension.scale(dtype.name, run.shape, values, *numbers, results):
                return self._numpy_kernel(start, parts)
        return output
