"""The element types, and what each format calls them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class DType(NamedTuple):
    name: str  # numpy's or ml_dtypes' name
    bits: int
    onnx: int  # TensorProto.DataType, which the C API uses too
    safetensors: str | None

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_castable(self) -> bool:
        return self.is_float and self.bits >= 8

    def nbytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def shape_nbytes(self, shape: Sequence[int]) -> int:
        return self.nbytes(prod(shape))

    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.name)


ALL = (
    DType("float32", 32, 1, "F32"),
    DType("uint8", 8, 2, "U8"),
    DType("int8", 8, 3, "I8"),
    DType("uint16", 16, 4, "U16"),
    DType("int16", 16, 5, "I16"),
    DType("int32", 32, 6, "I32"),
    DType("int64", 64, 7, "I64"),
    DType("bool", 8, 9, "BOOL"),
    DType("float16", 16, 10, "F16"),
    DType("float64", 64, 11, "F64"),
    DType("uint32", 32, 12, "U32"),
    DType("uint64", 64, 13, "U64"),
    DType("complex64", 64, 14, "C64"),
    DType("complex128", 128, 15, None),
    DType("bfloat16", 16, 16, "BF16"),
    DType("float8_e4m3fn", 8, 17, "F8_E4M3"),
    DType("float8_e4m3fnuz", 8, 18, "F8_E4M3FNUZ"),
    DType("float8_e5m2", 8, 19, "F8_E5M2"),
    DType("float8_e5m2fnuz", 8, 20, "F8_E5M2FNUZ"),
    DType("uint4", 4, 21, None),
    DType("int4", 4, 22, None),
    DType("float4_e2m1fn", 4, 23, "F4"),
    DType("float8_e8m0fnu", 8, 24, "F8_E8M0"),
    DType("uint2", 2, 25, None),
    DType("int2", 2, 26, None),
    DType("float6_e2m3fn", 6, 27, "F6_E2M3"),
    DType("float6_e3m2fn", 6, 28, "F6_E3M2"),
)

BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_ONNX = {dtype.onnx: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}

F64, F32, F16, BF16 = (BY_NAME[name] for name in ("float64", "float32", "float16", "bfloat16"))
INT8 = BY_NAME["int8"]
BY_OPTION = {"f32": F32, "f16": F16, "bf16": BF16, "int8": INT8}


@cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)
