"""Unpacking the codes of one chunk, and multiplying them by the scales of their blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from streampack.core.dtypes import BY_NAME, UINT8, DType
from streampack.core.errors import SourceError
from streampack.recipes.kernels.cast import Array, aligned, widened
from streampack.recipes.patches import patches

_Rows = TypeVar("_Rows", int, Array)


def unpack_rows(row_bytes: int, bits: int, width: int, start: int, parts: Sequence[memoryview]) -> memoryview:
    packed = np.frombuffer(parts[0], np.uint8).reshape(-1, row_bytes)
    if 8 % bits:
        single = np.unpackbits(packed, axis=1, count=width * bits, bitorder="little")
        codes = np.packbits(single.reshape(len(packed), width, bits), axis=2, bitorder="little")
    else:
        codes = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=2)
    return codes.reshape(len(packed), -1)[:, :width].ravel()[start % width :].data


def unpack_columns(
    dtype: DType, width: int, bits: int, places: Sequence[int], start: int, parts: Sequence[memoryview]
) -> memoryview:
    words = np.frombuffer(parts[0], f"<u{dtype.block_bytes}").reshape(-1, width)
    codes = np.stack([(words >> bits * place).astype(np.uint8) for place in places], axis=1)
    codes &= (1 << bits) - 1
    return codes.ravel()[start % (width * len(places)) :].data


class Grid(NamedTuple):
    """The blocks of a stack of matrices."""

    matrix: tuple[int, int]
    block: tuple[int, int]

    @property
    def width(self) -> int:
        return -(-self.matrix[1] // self.block[1])

    def row_of(self, row: _Rows) -> _Rows:
        height, step = self.matrix[0], self.block[0]
        found: _Rows = row // height * -(-height // step) + row % height // step
        return found


@dataclass
class ScalingKernel:
    """Its parts are the codes, the scales, and then any zero points and groups."""

    name: str
    grid: Grid
    dtypes: Sequence[DType]  # of the parts
    bias: int
    levels: Sequence[float]
    has_zero_points: bool
    has_groups: bool

    def __post_init__(self) -> None:
        # Every code is a byte, and looking it up is faster than ml_dtypes' cast.
        levels = self.levels or widened(memoryview(bytes(range(256))), self.dtypes[0])
        self._table = np.array(levels, np.float32) - np.float32(self.bias)

    def __call__(self, start: int, parts: Sequence[memoryview]) -> memoryview:
        grid, (height, width) = self.grid, self.grid.matrix
        values = self._table.take(np.frombuffer(parts[0], np.uint8))
        scales_dtype = BY_NAME["float8_e8m0fnu"] if self.dtypes[1] == UINT8 else self.dtypes[1]
        scales = widened(parts[1], scales_dtype).reshape(-1, grid.width)
        groups = self._groups(parts[-1]) if self.has_groups else None
        for patch in patches(height, width, start, start + len(values)):
            rows = grid.row_of(np.arange(patch.rows.start, patch.rows.stop)) - grid.row_of(start // width)
            columns = np.arange(
                patch.columns.start, patch.columns.stop if grid.width > 1 else patch.columns.start + 1
            )
            columns = columns // grid.block[1] if groups is None else groups[columns]
            part = values[patch.part].reshape(patch.shape)
            with np.errstate(all="ignore"):
                if self.has_zero_points:
                    part -= (
                        widened(parts[2], self.dtypes[2]).reshape(scales.shape)[rows].take(columns, axis=1)
                    )
                part *= scales[rows].take(columns, axis=1)
        return values.data.cast("B")

    def _groups(self, content: memoryview) -> Array:
        groups = aligned(content, self.dtypes[-1])
        if groups.min() < 0 or groups.max() >= self.grid.width:
            raise SourceError(f"tensor {self.name!r} is damaged: it names a group that has no scale")
        return groups
