"""Tensors that combine others of one shape, element by element."""

from collections.abc import Sequence
from dataclasses import dataclass

from streampack.core.dtypes import F32, F64, DType
from streampack.core.errors import ConversionError
from streampack.core.recipes import Kernel, Recipe
from streampack.core.tensors import Tensor


@dataclass(unsafe_hash=True, slots=True)
class _Combination(Recipe):
    tensors: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0].shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.tensors


@dataclass(unsafe_hash=True, slots=True)
class WeightedSum(_Combination):
    """It is summed in f64, so that the mean of equal values is that value."""

    weights: tuple[float, ...]
    divisor: float = 1.0

    @property
    def dtype(self) -> DType:
        return F64 if self.tensors[0].dtype == F64 else F32

    @property
    def text(self) -> str:
        return f"weighted sum 1 {[number.hex() for number in (*self.weights, self.divisor)]} "

    def kernel(self, name: str) -> Kernel:
        import numpy as np

        from streampack.recipes.kernels.cast import as_doubles

        def add(start: int, parts: Sequence[memoryview]) -> memoryview:
            terms = (
                weight * as_doubles(part, tensor.dtype)
                for part, tensor, weight in zip(parts, self.tensors, self.weights, strict=True)
            )
            with np.errstate(all="ignore"):
                total = next(terms)
                for term in terms:
                    total += term
                total /= self.divisor
                return total.astype(self.dtype.numpy(), copy=False).data.cast("B")

        return add


@dataclass(unsafe_hash=True, slots=True)
class Subtracted(_Combination):
    """The second tensor less the first, in f64. Where both have the same infinity or are NaN, it is zero."""

    @property
    def dtype(self) -> DType:
        return F64

    @property
    def text(self) -> str:
        return "subtracted 1 "

    def kernel(self, name: str) -> Kernel:
        import numpy as np

        from streampack.recipes.kernels.cast import as_doubles

        def subtract(start: int, parts: Sequence[memoryview]) -> memoryview:
            old, new = map(as_doubles, parts, (tensor.dtype for tensor in self.tensors))
            with np.errstate(all="ignore"):
                return np.where((old == new) | (np.isnan(old) & np.isnan(new)), 0, new - old).data.cast("B")

        return subtract


@dataclass(unsafe_hash=True, slots=True)
class Common(_Combination):
    """The value of tensors that have no mean, and so have to be equal."""

    @property
    def dtype(self) -> DType:
        return self.tensors[0].dtype

    @property
    def text(self) -> str:
        return "common 1 "

    def kernel(self, name: str) -> Kernel:
        def compare(start: int, parts: Sequence[memoryview]) -> memoryview:
            if len(set(map(bytes, parts))) > 1:
                raise ConversionError(
                    f"tensor {name!r} differs between the models, and {self.dtype.name} cannot be averaged; "
                    "--exclude leaves it out"
                )
            return parts[0]

        return compare
