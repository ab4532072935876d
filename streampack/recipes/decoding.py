"""Decoding a checkpoint that is quantized already: unpacking its codes, and applying its scales."""

from dataclasses import dataclass
from functools import partial

from streampack.core.dtypes import F32, UINT8, DType
from streampack.core.recipes import Kernel, Part, Recipe
from streampack.core.tensors import Tensor
from streampack.recipes.patches import touched


@dataclass(unsafe_hash=True, slots=True)
class _Unpacked(Recipe):
    """Unsigned codes of up to 8 bits, each in a byte of its own."""

    STREAMS_FIRST_INPUT = False

    words: Tensor
    bits: int

    @property
    def dtype(self) -> DType:
        return UINT8

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.words,)


@dataclass(unsafe_hash=True, slots=True)
class UnpackedRows(_Unpacked):
    """Each row of words holds a row of `width` codes, lowest bits first. A code may straddle two words."""

    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.width)

    @property
    def text(self) -> str:
        return f"unpacked rows 1 {self.bits} {self.width} "

    def needs(self, start: int, stop: int) -> list[Part]:
        rows, size = touched(self.width, start, stop), self.words.shape[-1]
        return [Part(0, rows.start * size, rows.stop * size)]

    def kernel(self, name: str) -> Kernel:
        from streampack.recipes.kernels.decoding import unpack_rows

        return partial(unpack_rows, self.words.dtype.nbytes(self.words.shape[-1]), self.bits, self.width)


@dataclass(unsafe_hash=True, slots=True)
class UnpackedColumns(_Unpacked):
    """Each word holds the codes of several rows in one column."""

    # For each of those rows, the place of its code in the word, counted from the lowest bits.
    places: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, height, width = self.words.shape
        return (*stack, height * len(self.places), width)

    @property
    def text(self) -> str:
        return f"unpacked columns 1 {self.bits} {self.places} "

    def needs(self, start: int, stop: int) -> list[Part]:
        width = self.words.shape[-1]
        rows = touched(width * len(self.places), start, stop)
        return [Part(0, rows.start * width, rows.stop * width)]

    def kernel(self, name: str) -> Kernel:
        from streampack.recipes.kernels.decoding import unpack_columns

        return partial(unpack_columns, self.words.dtype, self.words.shape[-1], self.bits, self.places)


@dataclass(unsafe_hash=True, slots=True)
class BlockScaled(Recipe):
    """(code - bias - zero point) * scale, in f32, for a stack of matrices that are cut into blocks.

    The scales and the zero points have a number for each block, in C order. Blocks at the edges are cropped.
    """

    codes: Tensor
    scales: Tensor  # If they are uint8, each is a power of two, as float8_e8m0fnu.
    matrix: tuple[int, int]
    block: tuple[int, int]
    zero_points: Tensor | None = None
    bias: int = 0
    # For each column, the number of its block within the row, if those are not in order.
    groups: Tensor | None = None
    # The value of each code, if that is not the code itself.
    levels: tuple[float, ...] = ()

    @property
    def dtype(self) -> DType:
        return F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.zero_points, self.groups)))

    @property
    def text(self) -> str:
        extras = f"{self.zero_points is not None} {self.bias} {self.groups is not None} {self.levels}"
        return f"block scaled 1 {self.matrix} {self.block} {extras} "

    def needs(self, start: int, stop: int) -> list[Part]:
        from streampack.recipes.kernels.decoding import Grid

        grid = Grid(self.matrix, self.block)
        rows = touched(self.matrix[1], start, stop)
        first, end = grid.row_of(rows[0]) * grid.width, (grid.row_of(rows[-1]) + 1) * grid.width
        parts = [Part(0, start, stop), Part(1, first, end)]
        if self.zero_points:
            parts.append(Part(len(parts), first, end))
        if self.groups:
            parts.append(Part(len(parts), 0, self.matrix[1]))
        return parts

    def kernel(self, name: str) -> Kernel:
        from streampack.recipes.kernels.decoding import Grid, ScalingKernel

        return ScalingKernel(
            name,
            Grid(self.matrix, self.block),
            [tensor.dtype for tensor in self.inputs],
            self.bias,
            self.levels,
            has_zero_points=self.zero_points is not None,
            has_groups=self.groups is not None,
        )
