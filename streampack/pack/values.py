"""The float32 values that a stored tensor stands for."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack.core import dtypes
from streampack.core.errors import PackError
from streampack.core.fingerprints import CHUNK
from streampack.pack.manifest_pb2 import Extent
from streampack.recipes.block_formats import BLOCK_FORMATS
from streampack.recipes.kernels.block_bits import dequantized


def values_of(
    name: str,
    stored: NDArray[Any],
    extent: Extent,
    scales: NDArray[Any] | None,
    axis: int,
    names: Iterable[str],
) -> NDArray[np.float32]:
    """`scales` are those that the build added, and `names` are those of all the pack's tensors."""
    dtype = dtypes.BY_NAME[extent.dtype]
    if dtype.name in BLOCK_FORMATS:
        values = np.empty(tuple(extent.shape), np.float32)
        for start in range(0, values.size, CHUNK):
            blocks = stored[dtype.nbytes(start) : dtype.nbytes(start + CHUNK)]
            values.reshape(-1)[start : start + CHUNK] = dequantized(dtype, blocks.data)
        return values
    if scales is not None:
        values = stored.astype(np.float32)
        values -= dtypes.UINT8_ZERO if dtype == dtypes.UINT8 else 0
        values *= scales.astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - axis))
        return values
    if not dtype.is_castable or (dtype.bits == 8 and any("scale" in other for other in names)):
        raise PackError(
            f"{name!r} is {dtype.name}, and the pack does not record what values that stands for; "
            "if it is of a quantized checkpoint, build that with --dtype f32"
        )
    return stored.astype(np.float32)
