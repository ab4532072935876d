"""A weight that a graph pass has transposed, reshaped, cut or scaled."""

from collections.abc import Sequence
from dataclasses import dataclass

from xxhash import xxh3_128_hexdigest

from streampack import native
from streampack.core.dtypes import DType
from streampack.core.layouts import Strided
from streampack.core.recipes import Kernel, Recipe
from streampack.core.tensors import Tensor, View
from streampack.recipes.channels import ChannelFactors
from streampack.recipes.twins.scaling import ScalingTwin

# Stored keys hold it. Raise it when the results change.
_KERNEL_VERSION = 1


@dataclass(unsafe_hash=True, slots=True)
class Derived(Recipe):
    """Its key comes from the fingerprint of `origin`, so that it is only computed if that is new."""

    dtype: DType
    origin: View
    rearranged: View  # the origin's bytes, viewed in the shape and order of the result
    # Each value is multiplied by its factor, and its offset is added. These are f32: one for each index of
    # the axis, one for all, or none.
    axis: int = 0
    factors: bytes = b""
    offsets: bytes = b""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rearranged.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.rearranged,)

    @property
    def leaves(self) -> tuple[View, ...]:
        return (self.origin,)

    @property
    def text(self) -> str:
        numbers = xxh3_128_hexdigest(self.factors + self.offsets)
        order = self.rearranged.layout if isinstance(self.rearranged.layout, Strided) else None
        start = self.rearranged.offset - self.origin.offset
        scaling = f"{self.axis} {len(self.factors)} {numbers}"
        return f"derived {_KERNEL_VERSION} {start} {self.shape} {order} {scaling}"

    @property
    def formula(self) -> str:
        return f"{self.dtype.name} {self.text} "

    def kernel(self, name: str) -> Kernel:
        if not self.factors:
            return lambda start, parts: parts[0]
        scaling = ChannelFactors(self.rearranged, self.axis, self.factors, self.offsets)

        def numpy_kernel(start: int, parts: Sequence[memoryview]) -> memoryview:
            from streampack.recipes.kernels.scaling import scaled

            return scaled(scaling, start, parts[0])

        return (
            ScalingTwin(scaling, numpy_kernel) if native.takes(self.rearranged.dtype.name) else numpy_kernel
        )
