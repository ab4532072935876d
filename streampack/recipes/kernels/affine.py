"""Affine quantization of one chunk, whose values are known to be finite."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streampack.core.dtypes import DType
from streampack.recipes.kernels.cast import Array, widened


@dataclass
class AffineKernel:
    source: DType
    target: DType
    scale: float
    zero: int
    least: int
    _last: NDArray[np.float64] = field(init=False)

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        integers = self.target.numpy()
        with np.errstate(all="ignore"):
            steps = self._last = widened(parts[0], self.source).astype(np.float64)
            steps /= self.scale
            steps += self.zero
            np.rint(steps, out=steps).clip(self.least, np.iinfo(integers).max, out=steps)
            return steps.astype(integers).data.cast("B")

    def restored(self) -> Array:
        return np.multiply(self._last - self.zero, self.scale)
