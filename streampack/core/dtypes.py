"""The element types. What a format calls them is in that format's package."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    """Elements are stored in blocks: float32 has one in 4 bytes, and int4 has two in 1 byte."""

    name: str  # numpy's, ml_dtypes' or ggml's name
    block_length: int
    block_bytes: int

    @property
    def bits(self) -> int:
        """For each element, rounded down."""
        return 8 * self.block_bytes // self.block_length

    @property
    def is_packed(self) -> bool:
        """Whether elements share their bytes, so that numpy cannot view them."""
        return self.block_length > 1

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_quantized(self) -> bool:
        """Whether each block also holds the scales of its elements."""
        return self.block_length >= 32

    @property
    def is_castable(self) -> bool:
        return self.is_float and not self.is_packed

    def nbytes(self, count: int) -> int:
        return -(-count * self.block_bytes // self.block_length)

    def shape_nbytes(self, shape: Sequence[int]) -> int:
        return self.nbytes(prod(shape))

    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.name)


ALL = (
    DType("float32", 1, 4),
    DType("uint8", 1, 1),
    DType("int8", 1, 1),
    DType("uint16", 1, 2),
    DType("int16", 1, 2),
    DType("int32", 1, 4),
    DType("int64", 1, 8),
    DType("bool", 1, 1),
    DType("float16", 1, 2),
    DType("float64", 1, 8),
    DType("uint32", 1, 4),
    DType("uint64", 1, 8),
    DType("complex64", 1, 8),
    DType("complex128", 1, 16),
    DType("bfloat16", 1, 2),
    DType("float8_e4m3fn", 1, 1),
    DType("float8_e4m3fnuz", 1, 1),
    DType("float8_e5m2", 1, 1),
    DType("float8_e5m2fnuz", 1, 1),
    DType("uint4", 2, 1),
    DType("int4", 2, 1),
    DType("float4_e2m1fn", 2, 1),
    DType("float8_e8m0fnu", 1, 1),
    DType("uint2", 4, 1),
    DType("int2", 4, 1),
    DType("float6_e2m3fn", 4, 3),
    DType("float6_e3m2fn", 4, 3),
)

# The block types of ggml. recipes/block_formats.py describes those that can be computed and decoded.
QUANTIZED = (
    DType("q4_0", 32, 18),
    DType("q4_1", 32, 20),
    DType("q5_0", 32, 22),
    DType("q5_1", 32, 24),
    DType("q8_0", 32, 34),
    DType("q2_k", 256, 84),
    DType("q3_k", 256, 110),
    DType("q4_k", 256, 144),
    DType("q5_k", 256, 176),
    DType("q6_k", 256, 210),
    DType("iq4_nl", 32, 18),
    DType("iq4_xs", 256, 136),
    DType("iq1_s", 256, 50),
    DType("iq1_m", 256, 56),
    DType("iq2_xxs", 256, 66),
    DType("iq2_xs", 256, 74),
    DType("iq2_s", 256, 82),
    DType("iq3_xxs", 256, 98),
    DType("iq3_s", 256, 110),
    DType("tq1_0", 256, 54),
    DType("tq2_0", 256, 66),
    DType("mxfp4", 32, 17),
    DType("nvfp4", 64, 36),
    DType("q1_0", 128, 18),
)

BY_NAME = {dtype.name: dtype for dtype in (*ALL, *QUANTIZED)}

F64, F32, F16, BF16 = (BY_NAME[name] for name in ("float64", "float32", "float16", "bfloat16"))
INT8, UINT8 = BY_NAME["int8"], BY_NAME["uint8"]
# Where a build stores symmetric codes as uint8, this one stands for zero.
UINT8_ZERO = 128
BY_OPTION = {"f32": F32, "f16": F16, "bf16": BF16, "int8": INT8}


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)
