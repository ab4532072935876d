"""A cast from one float dtype to another."""

from dataclasses import dataclass
from functools import partial

from streampack import native
from streampack.core.dtypes import DType
from streampack.core.recipes import Conversion, ConversionKernel
from streampack.core.tensors import Tensor
from streampack.recipes.twins.cast import CastTwin

# Stored keys hold it. Raise it when the results change.
_KERNEL_VERSION = 1


@dataclass(unsafe_hash=True, slots=True)
class Cast(Conversion):
    IS_POINTWISE = True

    dtype: DType
    on_overflow: str
    # From f32 to bf16 by dropping bits, instead of rounding to the nearest value.
    truncates: bool = False

    @property
    def text(self) -> str:
        return f"cast {_KERNEL_VERSION} {self.dtype.name} {self.on_overflow}{' truncated' * self.truncates}"

    def kernel(self, name: str) -> ConversionKernel:
        if self.truncates or not native.takes(self.source.dtype.name, self.dtype.name):
            return self._numpy_kernel(name)
        return CastTwin(self.source.dtype, self.dtype, partial(self._numpy_kernel, name))

    def _numpy_kernel(self, name: str) -> ConversionKernel:
        from streampack.recipes.kernels.cast import CastKernel

        return CastKernel(name, self.source.dtype, self.dtype, self.on_overflow, self.truncates)


def in_dtype(tensor: Tensor, dtype: DType, on_overflow: str = "inf") -> Tensor:
    """It starts from the tensor's source, so that values are only rounded once."""
    return tensor.source if tensor.source.dtype == dtype else Cast(tensor.source, dtype, on_overflow)
