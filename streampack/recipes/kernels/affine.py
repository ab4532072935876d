"""Affine quantization of one chunk, whose values are known to be finite."""

from collections.abc import Sequence

import numpy as np

from streampack.recipes.affine import AffineQuantized
from streampack.recipes.kernels.cast import Array, widened


class AffineKernel:
    def __init__(self, tensor: AffineQuantized) -> None:
        self._tensor, self._last = tensor, np.empty(0)

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        tensor, integers = self._tensor, self._tensor.dtype.numpy()
        with np.errstate(all="ignore"):
            steps = self._last = widened(parts[0], tensor.source.dtype).astype(np.float64)
            steps /= tensor.scale
            steps += tensor.zero
            np.rint(steps, out=steps).clip(tensor.least, np.iinfo(integers).max, out=steps)
            return steps.astype(integers).data.cast("B")

    def restored(self) -> Array:
        return (self._last - self._tensor.zero) * self._tensor.scale
