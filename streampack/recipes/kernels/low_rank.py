"""Adding a low-rank product to one chunk, and the two passes of DoRA."""

from collections.abc import Iterator, Sequence

import numpy as np

from streampack.core.dtypes import F32, DType
from streampack.core.errors import ConversionError
from streampack.core.recipes import Space
from streampack.core.tensors import Tensor
from streampack.recipes.channels import ChannelFactors, channel_runs
from streampack.recipes.kernels.cast import Array, aligned, widened
from streampack.recipes.kernels.scaling import scaled


def add_product(
    name: str,
    dtype: DType,
    sizes: tuple[int, int, int],
    column: int,
    scale: float,
    values: memoryview,
    left: memoryview,
    right: memoryview,
    output: memoryview,
) -> None:
    """A loop takes the place of BLAS, whose sums have another order on each CPU."""
    rows, rank, columns = sizes
    lefts = aligned(left, F32).reshape(rows, rank)
    rights = aligned(right, F32).reshape(rank, -1)[:, column : column + columns]
    sums, term = (
        np.frombuffer(output, np.float32).reshape(rows, columns),
        np.empty((rows, columns), np.float32),
    )
    sums[:] = 0
    with np.errstate(all="ignore"):
        for k in range(rank):
            sums += np.multiply(lefts[:, k, None], rights[k], out=term)
        sums *= np.float32(scale)
        _check_finite(name, sums)
        sums += widened(values, dtype).reshape(rows, columns)


def _check_finite(name: str, update: Array) -> None:
    if not np.isfinite(update).all():
        raise ConversionError(
            f"the adapter's update of {name!r} holds NaN or infinity; its training may have diverged"
        )


def sums_of_squares(
    shape: tuple[int, ...], axis: int, start: int, chunk: memoryview
) -> Iterator[tuple[slice, Array]]:
    """Of runs of channels. A square of an f32 is exact in f64."""
    squares = np.square(aligned(chunk, F32), dtype=np.float64)
    for run in channel_runs(shape, axis, start, len(squares)):
        yield run.channels, squares[run.part].reshape(run.shape).sum(axis=2).sum(axis=0)


class NormsAccumulator:
    def __init__(self, channels: int, result: Space, offset: int) -> None:
        self._sums, self._result, self._offset = np.zeros(channels), result, offset

    def add(self, summary: list[tuple[slice, Array]]) -> None:
        for channels, sums in summary:
            self._sums[channels] += sums

    def finish(self) -> None:
        with np.errstate(all="ignore"):
            self._result.write(np.sqrt(self._sums).astype(np.float32).data, self._offset)


def renormalized(
    name: str, values: Tensor, axis: int, magnitudes_dtype: DType, start: int, parts: Sequence[memoryview]
) -> memoryview:
    magnitudes, norms = widened(parts[1], magnitudes_dtype), aligned(parts[2], F32)
    with np.errstate(all="ignore"):
        # A channel of zeros has no direction, and stays as it is.
        factors = magnitudes / np.where(norms == 0, np.float32(1), norms)
    _check_finite(name, factors)
    return scaled(ChannelFactors(values, axis, factors.tobytes(), b""), start, parts[0])
