"""Affine quantization with one scale and one zero point for the whole tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from streampack.core.dtypes import DType
from streampack.core.recipes import Conversion, ConversionKernel

# Stored keys hold it. Raise it when the results change.
_KERNEL_VERSION = 1


class AffineParameters(NamedTuple):
    """An integer of a uint8 tensor stands for `(integer - zero) * scale`."""

    scale: float
    zero: int
    # The runtime finds the real parameters from each input, and these are only an estimate.
    is_dynamic: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        return -self.zero * self.scale, (255 - self.zero) * self.scale


@dataclass(unsafe_hash=True, slots=True)
class AffineQuantized(Conversion):
    """Each value over `scale`, rounded, plus `zero`; from `least` up to the largest integer of the dtype."""

    dtype: DType
    scale: float
    zero: int
    least: int

    @property
    def text(self) -> str:
        return f"steps {_KERNEL_VERSION} {self.dtype.name} {self.scale!r} {self.zero} {self.least}"

    def kernel(self, name: str) -> ConversionKernel:
        from streampack.recipes.kernels.affine import AffineKernel

        return AffineKernel(self.source.dtype, self.dtype, self.scale, self.zero, self.least)
