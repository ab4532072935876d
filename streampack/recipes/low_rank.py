"""The arithmetic of LoRA and DoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streampack import native
from streampack.core.dtypes import F32, DType
from streampack.core.recipes import Accumulator, Kernel, Part, Recipe, Reduction, Space
from streampack.core.tensors import Tensor
from streampack.recipes.cast import Cast
from streampack.recipes.patches import patches, touched
from streampack.recipes.twins.buffers import OutputBuffer


@dataclass(unsafe_hash=True, slots=True)
class LowRankUpdate(Recipe):
    """base + scale * (left @ right), in f32, for each matrix of a stack.

    In C order, the inputs are matrices of [height, width], [height, rank] and [rank, width].
    """

    base: Tensor
    left: Tensor
    right: Tensor
    height: int
    rank: int
    width: int
    scale: float

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.base, self.left, self.right

    @property
    def text(self) -> str:
        return f"low rank 1 {self.height} {self.rank} {self.width} {self.scale.hex()} "

    def needs(self, start: int, stop: int) -> list[Part]:
        rows, matrices = touched(self.width, start, stop), touched(self.height * self.width, start, stop)
        right_size = self.rank * self.width
        return [
            Part(0, start, stop),
            Part(1, rows.start * self.rank, rows.stop * self.rank),
            Part(2, matrices.start * right_size, matrices.stop * right_size),
        ]

    def kernel(self, name: str) -> Kernel:
        return _Updater(name, self)


class _Updater:
    def __init__(self, name: str, recipe: LowRankUpdate) -> None:
        self._name, self._recipe, self._output = name, recipe, OutputBuffer()
        self._widen_left, self._widen_right = (_widener(name, factor) for factor in recipe.inputs[1:])
        self._has_twin = native.takes(recipe.base.dtype.name)

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        recipe, dtype = self._recipe, self._recipe.base.dtype
        height, rank, width = recipe.height, recipe.rank, recipe.width
        lefts, rights = self._widen_left(0, parts[1:2]), self._widen_right(0, parts[2:3])
        count, first_row = len(parts[0]) // dtype.block_bytes, start // width
        output = self._output.take(F32.nbytes(count))
        for part, rows, columns in patches(height, width, start, start + count):
            matrix = rows.start // height - first_row // height
            arguments = (
                (len(rows), rank, len(columns)),
                columns.start,
                recipe.scale,
                parts[0][dtype.nbytes(part.start) : dtype.nbytes(part.stop)],
                lefts[F32.nbytes((rows.start - first_row) * rank) :][: F32.nbytes(len(rows) * rank)],
                rights[F32.nbytes(matrix * rank * width) :][: F32.nbytes(rank * width)],
                output[F32.nbytes(part.start) : F32.nbytes(part.stop)],
            )
            if not (self._has_twin and native.extension.add_product(dtype.name, *arguments)):
                from streampack.recipes.kernels.low_rank import add_product

                add_product(self._name, dtype, *arguments)
        return output


def _widener(name: str, tensor: Tensor) -> Kernel:
    return (lambda start, parts: parts[0]) if tensor.dtype == F32 else Cast(tensor, F32, "inf").kernel(name)


@dataclass(unsafe_hash=True, slots=True)
class Norms(Reduction):
    """The L2 norm of the f32 values at each index of an axis."""

    axis: int

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source.shape[self.axis],)

    @property
    def text(self) -> str:
        return f"norms 1 {self.axis} "

    def summarize(self, summary: Any, start: int, chunk: memoryview) -> Any:
        from streampack.recipes.kernels.low_rank import sums_of_squares

        # Each chunk's sums stay apart, so that the total does not depend on how chunks are shared out.
        return [*(summary or ()), *sums_of_squares(self.source.shape, self.axis, start, chunk)]

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        from streampack.recipes.kernels.low_rank import NormsAccumulator

        return NormsAccumulator(self.count, result, offset)


@dataclass(unsafe_hash=True, slots=True)
class Renormalized(Recipe):
    """f32 values, scaled so that those at each index of an axis have a given L2 norm."""

    values: Tensor
    magnitudes: Tensor
    axis: int

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.values, self.magnitudes, Norms(self.values, self.axis)

    @property
    def text(self) -> str:
        return "renormalized 1 "

    def needs(self, start: int, stop: int) -> list[Part]:
        channels = self.shape[self.axis]
        return [Part(0, start, stop), Part(1, 0, channels), Part(2, 0, channels)]

    def kernel(self, name: str) -> Kernel:
        from streampack.recipes.kernels.low_rank import renormalized

        return lambda start, parts: renormalized(
            name, self.values, self.axis, self.magnitudes.dtype, start, parts
        )
